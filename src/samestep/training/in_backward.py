"""`in_backward=True`: finds out whether weights can be updated while a backward pass is still running.

They can if each gradient arrives once, and nothing reads a weight after its gradient has arrived. No list of layers
can tell, so each new graph is rehearsed: a backward pass that keeps nothing, with every operator watched.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.nested import tensors_in
from samestep.parallel.gradients import Backward
from samestep.parallel.pipeline import Pipeline
from samestep.parallel.sharding import Sharding
from samestep.parallel.sums import indices_of
from samestep.tensors import fingerprint
from samestep.torch_private import OperatorMode

_MOST_GRAPHS = 256
_REFUSED_NODES = {
    "CheckpointFunctionBackward": "reentrant activation checkpointing, which hides its gradients until it runs: "
    "checkpoint with use_reentrant=False",
    "CompiledFunctionBackward": "a model under torch.compile, whose backward pass cannot be repeated or watched: "
    "run it uncompiled",
}


class PutOff(NamedTuple):
    """A backward pass that waits for `engine.step`, and the state of torch's generators that it would have met."""

    job: Backward
    draws: list[Tensor]

    @classmethod
    def of(cls, job: Backward) -> "PutOff":
        return cls(job, [get() for get, _ in _generators(job)])

    @contextmanager
    def drawing_as_then(self) -> Iterator[None]:
        generators = _generators(self.job)
        now = [get() for get, _ in generators]
        for (_, put), state in zip(generators, self.draws, strict=True):
            put(state)
        try:
            yield
        finally:
            for (_, put), state in zip(generators, now, strict=True):
                put(state)


def _generators(job: Backward) -> list[tuple[Callable[[], Tensor], Callable[[Tensor], None]]]:
    found: list[tuple[Any, Any]] = [(torch.get_rng_state, torch.set_rng_state)]
    if job.loss is not None and (device := job.loss.device).type != "cpu":
        module = torch.get_device_module(device)
        found.append((lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)))
    return found


class Unsuitable(Exception):
    """Says what keeps a backward pass from updating as it goes, and the way out."""


class Rehearsals:
    """For each graph that has been seen, the order in which its gradients arrive."""

    def __init__(self, sharding: Sharding, models: Mapping[str, nn.Module]) -> None:
        self._sharding, self._models = sharding, models
        self._orders: dict[Hashable, list[int]] = {}

    def arrivals(self, pipeline: Pipeline, put_off: PutOff, wanted: int) -> list[int]:
        """The parameters that the backward pass gives a gradient, in order. Raises `Unsuitable`, changing nothing."""
        if put_off.job.loss is None:
            return []
        graph = self._outline(put_off.job.loss), wanted
        if graph not in self._orders:
            if len(self._orders) >= _MOST_GRAPHS:
                self._orders.clear()
            self._orders[graph] = self._rehearse(pipeline, put_off, wanted)
        return self._orders[graph]

    def _outline(self, loss: Tensor) -> Hashable:
        """How many nodes of each kind the graph has, and which parameters it leads to."""
        kinds: Counter[str] = Counter()
        leaves = set()
        seen, pending = {loss.grad_fn}, [loss.grad_fn] if loss.grad_fn else []
        while pending:
            node = pending.pop()
            kinds[type(node).__name__] += 1
            if hasattr(node, "variable"):
                leaves.add(self._sharding.index.get(node.variable))
                if node.variable not in self._sharding.index:
                    raise Unsuitable(
                        "a loss that also gives a gradient to a tensor outside the prepared models, which would get it "
                        "late and more than once: detach that tensor, or prepare its module"
                    )
            for following, _ in node.next_functions:
                if following is not None and following not in seen:
                    seen.add(following)
                    pending.append(following)
        for kind in kinds.keys() & _REFUSED_NODES.keys():
            raise Unsuitable(_REFUSED_NODES[kind])
        return frozenset(kinds.items()), frozenset(leaves)

    def _rehearse(self, pipeline: Pipeline, put_off: PutOff, wanted: int) -> list[int]:
        entries = self._sharding.plan.entries
        buffers = {key: each for name, model in self._models.items() for key, each in model.named_buffers(name)}
        kept = {name: buffer.clone() for name, buffer in buffers.items()}
        trained = (index for index in indices_of(wanted) if self._sharding.parameters[index].requires_grad)
        with put_off.drawing_as_then(), _Reads(self._sharding, trained, pipeline) as reads:
            pipeline.rehearse(put_off.job)
        changed = [name for name, buffer in buffers.items() if fingerprint(buffer) != fingerprint(kept[name])]
        for name in changed:
            buffers[name].data.copy_(kept[name])
        if changed:
            raise Unsuitable(
                f"a backward pass that changes buffer {changed[0]}, as activation checkpointing around BatchNorm does: "
                "leave that layer outside the checkpoint"
            )
        for index in (index for index, count in pipeline.arrivals.items() if count > 1):
            raise Unsuitable(f"a backward pass that gives {entries[index].name} its gradient in several parts")
        for index in reads.late | (reads.early - pipeline.arrivals.keys()):
            raise Unsuitable(
                f"a backward pass that reads {entries[index].name} when it may be updated already, as one through "
                "weight.detach() does: use weight.detach().clone(), outside any activation checkpoint"
            )
        return list(pipeline.arrivals)


class _Reads(OperatorMode):
    """Notes the parameters whose memory an operator is given before their gradient has arrived, and after."""

    def __init__(self, sharding: Sharding, indices: Iterable[int], pipeline: Pipeline) -> None:
        super().__init__()
        self.early: set[int] = set()
        self.late: set[int] = set()
        self._pipeline = pipeline
        self._by_storage: dict[int, list[tuple[int, range]]] = {}
        for index in indices:
            parameter = sharding.parameters[index]
            memory = range(parameter.data_ptr(), parameter.data_ptr() + parameter.nbytes)
            self._by_storage.setdefault(parameter.untyped_storage().data_ptr(), []).append((index, memory))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                for index, memory in self._by_storage.get(tensor.untyped_storage().data_ptr(), ()):
                    if tensor.data_ptr() in memory:
                        (self.late if index in self._pipeline.arrivals else self.early).add(index)
        return func(*args, **(kwargs or {}))
