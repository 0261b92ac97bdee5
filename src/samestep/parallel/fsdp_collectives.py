"""FSDP's collectives, checked to be the same on all workers without waiting for each other.

Workers that run different blocks would start different collectives, and mix up their weights, abort or hang. So each
collective is announced. All workers remember which one came next last time, and one that is about to start that one
goes ahead. Any other first waits to hear that the rest agree. If they do not, it takes part in the expected collective
with zeros, which frees those that went ahead to read the announcement and raise the same error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.parallel.flat import as_bytes
from samestep.workers import Workers
from samestep.workers.messages import DifferentCalls, wait

# torch 2.13 has renamed these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_ADVICE = (
    "Under strategy='fsdp' all workers must run the same modules, in evaluation too, and have the same frozen "
    "parameters: name in strategy_kwargs={'shard': [...]} only classes that every batch uses, or use strategy='zero'"
)


class Lockstep:
    """The order of the FSDP collectives of all engines on these workers, since only one may stand in with zeros."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._latest: tuple[str, str] = "", ""
        self._followers: dict[tuple[str, str], str] = {}
        self._with_zeros: dict[str, Callable[[], Any]] = {}

    @classmethod
    def for_new_engine(cls, workers: Workers) -> "Lockstep":
        lockstep = workers.rescue = workers.rescue if isinstance(workers.rescue, cls) else cls(workers)
        lockstep._followers.clear()  # An earlier engine's collective of the same name may be on another group.
        return lockstep

    def before(self, call: str, with_zeros: Callable[[], Any]) -> None:
        """Call it before each collective. `with_zeros` takes part in one like it."""
        self._with_zeros[call] = with_zeros
        if self._followers.get(self._latest) == call:
            self._workers.announce(call)
        else:
            self._workers.barrier(call)
            self._followers[self._latest] = call
        self._latest = self._latest[1], call

    def __call__(self, error: DifferentCalls) -> None:
        if any(call in self._with_zeros or call.startswith("FSDP's") for call in error.calls):
            if _ADVICE not in str(error):
                error.args = (f"{str(error).partition('. All must')[0]}. {_ADVICE}",)
            self._followers, self._latest = {}, ("", "")
        ahead = {call for call, waits in zip(error.calls, error.waiting, strict=True) if not waits}
        if error.waiting[self._workers.rank]:
            for call in ahead & self._with_zeros.keys():
                self._with_zeros[call]()


class _Collective:
    """What FSDP asks of a custom collective, for one sharded module."""

    def __init__(self, lockstep: Lockstep, module_name: str) -> None:
        self._lockstep, self._module_name = lockstep, module_name

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _announce(self, what: str, run: Callable[..., Any], output: Tensor, sent: Tensor, group: Any) -> None:
        lengths, dtype, device = (len(output), len(sent)), sent.dtype, sent.device

        def with_zeros() -> None:
            run(*(torch.zeros(length, dtype=dtype, device=device) for length in lengths), group)

        self._lockstep.before(f"FSDP's {what} of {self._module_name[-150:]} ({len(sent)} numbers)", with_zeros)


class GatherWeights(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        self._announce("gathering of the weights", _gather, output_tensor, input_tensor, group)
        return _gather(output_tensor, input_tensor, group, async_op)


class GatherNothing(_Collective):
    """For when FSDP is to make a module's whole parameters, and nothing will read their values."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        pass


class ScatterGradients(_Collective):
    """Gives each worker the sum of its shard, over the workers of its replica."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        self._announce("reduction of the gradients", _sum, output_tensor, input_tensor, group)
        _sum(output_tensor, input_tensor, group)


class SwapGradients(_Collective):
    """In the place of a sum, it gives `keep` the addends of this worker's shard: a row from each of all workers."""

    def __init__(self, lockstep: Lockstep, module_name: str, everyone: Any, keep: Callable[[Tensor], None]) -> None:
        super().__init__(lockstep, module_name)
        self._everyone, self._keep = everyone, keep

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        replicas = self._everyone.size() // group.size()
        sent = input_tensor if replicas == 1 else input_tensor.repeat(replicas)
        received = torch.empty_like(sent)
        self._announce("reduction of the gradients", _swap, received, sent, self._everyone)
        _swap(received, sent, self._everyone)
        self._keep(received.view(self._everyone.size(), -1))


def _gather(output: Tensor, sent: Tensor, group: Any, async_op: bool = False) -> Any:
    work = _all_gather(output, sent, group=group, async_op=True)
    return work if async_op else wait(work)


def _sum(output: Tensor, sent: Tensor, group: Any) -> None:
    if sent.is_cpu:  # gloo's reduce-scatter is an all-reduce, which moves twice the bytes.
        received = torch.empty_like(sent)
        _swap(received, sent, group)
        torch.sum(received.view(group.size(), -1), 0, out=output)
    else:
        wait(_reduce_scatter(output, sent, group=group, async_op=True))


def _swap(output: Tensor, sent: Tensor, group: Any) -> None:
    wait(dist.all_to_all_single(as_bytes(output), as_bytes(sent), group=group, async_op=True))
