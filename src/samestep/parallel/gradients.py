"""The first stage of the pipeline: takes each gradient as autograd finishes it, weighs it and adds it up."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.dividing import Division
from samestep.kernels.memory import plain
from samestep.kernels.norm import partial_squares
from samestep.optim.core.shards import own_rows
from samestep.parallel.sharding import Sharding
from samestep.parallel.stand_in import EDITED, StandIn
from samestep.parallel.sums import Arrival, Lane, Sums, TreeSums, indices_of, mask_of
from samestep.scalars import Scalar, is_one
from samestep.tensors import fingerprint, trainable
from samestep.torch_private import sparse_values, version
from samestep.workers import Workers
from samestep.workers.messages import wait

Parts = dict[int, Tensor]
"""Reduced gradients by parameter index: for each, the rows that this worker updates."""

_MOST_QUEUED = 2**20  # bytes


class EditedGradient(RuntimeError):
    """The script has changed `.grad` before it was reduced."""


class Turn(NamedTuple):
    """Where in its step a backward pass is. The default is one that no prepared loader stands behind."""

    lane: Lane = Lane()
    counts: tuple[int, ...] = (1,)
    """How many micro-batches each worker has in this pass."""
    number: int = 0
    """Of the micro-batch, among this worker's."""
    is_last: bool = True


class Tally(NamedTuple):
    """What one worker, or all, have had since the last update. Sets of parameters are masks."""

    present: int = 0
    unreduced: int = 0
    sparse: int = 0
    lanes: frozenset[Lane] = frozenset()
    last_calls: int = 0
    """How often `backward` was called on a worker's last micro-batch."""
    passes: int = 0
    """How many passes had begun at the latest call."""

    @classmethod
    def union(cls, tallies: Sequence[Self]) -> Self:
        *sets, last_calls, passes = zip(*tallies, strict=True)
        present, unreduced, sparse, lanes = (reduce(or_, column) for column in sets)
        return cls(present, unreduced, sparse, lanes, max(last_calls), max(passes))


class Backward(NamedTuple):
    """A backward pass to run: `factor` times the gradient of `loss`. Without a loss, there is nothing to add."""

    loss: Tensor | None
    factor: Scalar
    turn: Turn


def can_train(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def weighed(gradient: Tensor, factor: Scalar) -> Tensor:
    """A new tensor, since autograd may give views of one buffer to several. A factor of 0 clears even a NaN."""
    result = gradient.clone()
    values = sparse_values(result) if result.is_sparse else result
    if isinstance(factor, Tensor):
        factor = factor.to(values.device)
        values.masked_fill_(factor == 0, 0)
    values.mul_(factor)
    return result


class Gradients:
    """The gradients of all prepared parameters, from one update to the next. Subclasses reduce them over workers.

    An update goes: any number of `backward`s; `tally`, which the caller unites over workers; `reduce`; the optimizers'
    work on `parts`; `publish`; `clear`. Until `reduce`, `.grad` shows a sum or a stand-in, and must not be changed.
    """

    reduces_every_backward = False
    """If so, all workers must make the same `backward` calls, on fillers where need be."""
    runs_every_backward = False
    """If so, even a backward pass that counts for nothing must be run."""
    per_worker = False
    _own: Sums

    def __init__(self, workers: Workers, sharding: Sharding, bitwise: bool) -> None:
        self.takers: dict[int, Callable[[dict[Tensor, Tensor]], None]] = {}
        """For some parameters, what takes each gradient as it arrives, in place of the sum."""
        self.holds_back = False
        """Whether reducing must wait for `reduce`, because a backward pass may be put off until then."""
        self.work: int | None = None
        """Once set to 0, a fingerprint of the gradients that arrive, by which workers can tell equal work."""
        self.checking = False
        """Whether this step is one of those on which the run checks itself."""
        self.doubts: set[str] = set()
        """What such checks have found that makes the result depend on the number of workers."""
        self.arrivals: dict[int, int] = {}
        """How many gradients each parameter got in the latest backward pass, in the order of the first."""
        self._workers, self._sharding, self._bitwise = workers, sharding, bitwise
        self._running: Backward | None = None
        self._storages: set[int] = set()
        self._queue: deque[Arrival] = deque()
        self._room = 0  # for bytes in the queue
        self._shown: list[tuple[Tensor, Tensor, int]] = []
        self._stand_ins: dict[int, tuple[Any, Tensor]] = {}
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._begin_update()

    @property
    def in_rounds(self) -> bool:
        """Whether micro-batches must be dealt round by round, so that each round's gradients are neighbours."""
        return self._bitwise and self.reduces_every_backward

    def watch(self, indices: Iterable[int]) -> None:
        """Takes charge of these parameters' gradients, also of those that are frozen for now."""
        for index in indices:
            parameter = self._sharding.parameters[index]
            parameter.grad = None
            if not can_train(parameter):
                continue
            if self._sharding.plan.accum_dtype is not None:
                parameter.grad_dtype = None
            with trainable(parameter):
                hook = partial(_on_gradient, weakref.ref(self), index, parameter.numel() * parameter.itemsize)
                parameter.register_post_accumulate_grad_hook(hook)

    def share_out(self, divisions: Mapping[Tensor, Division]) -> dict[Tensor, range]:
        """As `Sharding.share_out`, also in the middle of a step. All workers call it together."""
        return self._sharding.share_out(divisions)

    def take_doubts(self) -> set[str]:
        doubts, self.doubts = self.doubts, set()
        return doubts

    def begin_pass(self, number: int, counts: tuple[int, ...]) -> None:
        """All workers start on micro-batches, of which each has `counts[rank]`."""
        self._counts[number] = counts

    def end_pass(self, number: int) -> None:
        """This worker has left its last micro-batch."""

    def backward(self, job: Backward) -> None:
        self.arrivals = {}
        self.hide()
        try:
            self._run(job)
        except BaseException:
            # Other workers have gone on with their collectives, whether or not a gradient has arrived here.
            self.is_spoiled |= bool(self.arrivals) or self.reduces_every_backward
            raise
        finally:
            self.show()

    def show(self, awaited: Iterable[int] = ()) -> None:
        """Fills `.grad` for the script's code, also for parameters whose gradient is only `awaited`."""
        self._awaited.update(awaited)
        parameters, is_alone = self._sharding.parameters, self._workers.world_size == 1
        for index in self._present | self._awaited:
            parameter = parameters[index]
            if not is_alone or (shown := self._own.peek(index)) is None:
                shown = self._stand_in(parameter)
            parameter.grad = shown
            self._shown.append((parameter, shown, 0 if type(shown) is StandIn else version(shown)))

    def hide(self) -> None:
        """Empties `.grad` again. What an edit does to one worker's sum would depend on how many workers there are."""
        everything, self._shown = self._shown, []
        problem = ""
        for parameter, shown, before in everything:
            if (found := parameter.grad) is None:
                problem = (
                    "a gradient was cleared in the middle of a step, which loses earlier micro-batches: leave out "
                    "zero_grad, since engine.step clears all gradients. To start again, call engine.discard"
                )
            elif found is not shown or (type(shown) is not StandIn and version(shown) != before):
                problem = EDITED
            parameter.grad = None
        for index, parameter in enumerate(self._sharding.parameters):
            if (by_hand := parameter.grad) is not None:
                parameter.grad = None
                if self._workers.world_size > 1:
                    problem = EDITED
                self._present.add(index)
                self._own.add(index, plain(by_hand), Lane(call=-1 - len(self._own.lanes())), 0)
        if problem:
            self.is_spoiled = True
            raise EditedGradient(problem)

    def tally(self) -> Tally:
        """What the other workers must know before `reduce`. All call it together, with `.grad` hidden."""
        return Tally(mask_of(self._present), mask_of(self._own.indices()), mask_of(self._sparse))

    def reduce(self, tally: Tally, wanted: int) -> None:
        """Sums the `wanted` gradients over all workers. One that no worker has stays missing."""
        for index in indices_of(tally.present & wanted):
            self._keep(index, self._own.take(index), tally)

    def parts(self, indices: Iterable[int]) -> Parts:
        """This worker's rows of the reduced gradients. `.grad` counts where it is set: it may have been edited."""
        parameters, found = self._sharding.parameters, {}
        for index in indices:
            parameter = parameters[index]
            if (whole := parameter.grad) is not None:
                found[index] = self._own_part(parameter, whole)
            elif index in self._cut:
                found[index] = self._cut[index]
        return found

    def make_whole(self, indices: Iterable[int]) -> None:
        """Puts these reduced gradients in `.grad` on all workers."""

    def publish(self, indices: Iterable[int]) -> None:
        """Gives all workers the rows of these weights that their owners have just updated."""

    def squares(self, parts: Parts, backend: str | None) -> Tensor:
        """This worker's contribution to a norm, as `partial_squares` gives it. Contributions can be added."""
        entries, device = self._sharding.plan.entries, self._workers.device
        cut = [part for index, part in parts.items() if entries[index].owned is not None]
        whole = [part for index, part in parts.items() if entries[index].owned is None]
        if not self._has_owners():
            return partial_squares(whole, backend, device)[None]
        return torch.stack([partial_squares(each, backend, device) for each in (whole, cut)])

    def sum_squares(self, contributions: Sequence[Tensor]) -> Tensor:
        """For each of this worker's `squares`, that of the whole gradients. All workers call it together."""
        stacked = torch.stack(list(contributions))
        if not self._has_owners():
            return stacked[:, 0]
        cut = stacked[:, 1].contiguous()
        wait(dist.all_reduce(cut, group=self._shard_group(cut.device), async_op=True))
        return stacked[:, 0] + cut

    def drain(self) -> None:
        """Waits for the reductions in flight. All workers call it together, after `tally`."""

    def clear(self, stepped: str = "") -> None:
        """Drops all gradients. `stepped` names the optimizers that used them."""
        self._shown, self.work = [], None
        for parameter in self._sharding.parameters:
            parameter.grad = None
        self._begin_update()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def check_state(self, state: dict[str, Any]) -> None:
        """Any state fits: it only tells when to start reducing."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _begin_update(self) -> None:
        self.is_spoiled = False
        """Whether the sums hold part of a backward pass, or an edit."""
        self._own = TreeSums() if self._bitwise else Sums()  # of this worker's micro-batches, in whole tensors
        self._reduced = TreeSums() if self._bitwise else Sums()  # of all workers', in this worker's rows
        self._cut: Parts = {}  # finished gradients that do not fit in .grad
        self._counts: dict[int, tuple[int, ...]] = {}
        self._present: set[int] = set()
        self._awaited: set[int] = set()
        self._sparse: set[int] = set()

    def _run(self, job: Backward, *, keep_graph: bool = False) -> None:
        if job.loss is None:
            return
        self._running, self.arrivals, self._room = job, {}, self._queue_size()
        try:
            job.loss.backward(retain_graph=keep_graph)
            self._empty_queue()
        except RuntimeError as error:
            if "retain_graph" in str(error):
                error.add_note(
                    "engine.backward keeps no graph: add up the losses of one forward pass, and call it once"
                )
            raise
        finally:
            self._running, self._storages, self._queue = None, set(), deque()

    def _queue_size(self) -> int:
        """Small gradients wait for each other, up to this many bytes: Python is far quicker on several in a row."""
        return min(_MOST_QUEUED, self._sharding.plan.bucket_bytes or _MOST_QUEUED)

    def _empty_queue(self) -> None:
        assert self._running is not None
        with self._lock:
            _, factor, turn = self._running
            queued, self._room = [self._queue.popleft() for _ in range(len(self._queue))], self._queue_size()
            indices = [each[0] for each in queued]
            if is_one(factor) and self.work is None:
                queued = self._own.add_together(queued)
            while queued:
                index, gradient, arrival = queued.pop(0)
                own = turn._replace(lane=turn.lane._replace(arrival=arrival)) if arrival else turn
                self._arrive(index, gradient, own)
                del gradient
            self._have_arrived(indices)

    def _have_arrived(self, indices: list[int]) -> None:
        """These parameters' gradients are in their sums now."""

    def _arrive(self, index: int, gradient: Tensor, turn: Turn) -> None:
        assert self._running is not None
        if not isinstance(self._running.factor, Tensor) and self._running.factor == 0:
            return  # The pass was run only for its collectives, or for the gradients of other tensors.
        gradient = plain(gradient)
        if not is_one(self._running.factor):
            gradient = weighed(gradient, self._running.factor)
        if self.work is not None:
            self.work = fingerprint(gradient, self.work)
        if index in self.takers:
            with torch.no_grad():
                self.takers[index]({self._sharding.parameters[index]: gradient})
            return
        if gradient.is_sparse:
            self._sparse.add(index)
        self._present.add(index)
        first, place = self._places(turn)
        self._own.add(index, self._alone(self._converted(index, gradient)), turn.lane, place, first)

    def _places(self, turn: Turn) -> tuple[int, int]:
        """The places of the first micro-batch in this worker's sum, and of the current one."""
        if not self._bitwise:
            return 0, 0
        first = sum(turn.counts[: self._workers.rank])
        return first, first + turn.number

    def _converted(self, index: int, gradient: Tensor) -> Tensor:
        dtype = self._sharding.plan.accum_dtype
        return gradient if dtype is None or gradient.is_complex() else gradient.to(dtype)

    def _alone(self, gradient: Tensor) -> Tensor:
        """The gradient in memory that no other has: for `a.T + b.T`, autograd gives both views of one buffer."""
        storage = (sparse_values(gradient) if gradient.is_sparse else gradient).untyped_storage().data_ptr()
        if storage in self._storages:
            return gradient.clone()
        self._storages.add(storage)
        return gradient

    def _keep(self, index: int, total: Tensor | None, tally: Tally) -> None:
        if total is not None:
            self._sharding.parameters[index].grad = self._as_given(index, total, tally)

    def _as_given(self, index: int, total: Tensor, tally: Tally) -> Tensor:
        """Sparse gradients travel dense, and some optimizers take no others."""
        return total.to_sparse(1) if tally.sparse >> index & 1 and not total.is_sparse else total

    def _own_part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        rows = self._sharding.rows.get(parameter)
        return own_rows(whole, rows) if rows is None or rows else parameter.new_empty(0)

    def _has_owners(self) -> bool:
        return bool(self._sharding.rows)

    def _shard_group(self, device: torch.device) -> "dist.ProcessGroup":
        return self._workers.group_for(device)

    def _stand_in(self, parameter: Tensor) -> Tensor:
        key = parameter.shape, parameter.dtype, parameter.device
        if (known := self._stand_ins.get(id(parameter))) is None or known[0] != key:
            known = self._stand_ins[id(parameter)] = key, StandIn.like(parameter)
        return known[1]


def _on_gradient(owner: "weakref.ref[Gradients]", index: int, size: int, parameter: Tensor) -> None:
    """It runs between two of torch's kernels, from cold caches, so it does as little as it can."""
    if (gradients := owner()) is None:
        return  # The engine is gone, and the model is a plain one again.
    gradient, parameter.grad = parameter.grad, None
    if gradients._running is None:
        raise RuntimeError(
            "loss.backward() was called on a prepared model, which would skip the weighting, the loss scale and "
            "the other workers: call engine.backward(loss) instead"
        )
    if gradient is not None:
        arrival = gradients.arrivals.get(index, 0)
        gradients.arrivals[index] = arrival + 1
        gradients._queue.append((index, gradient, arrival))
        gradients._room -= size
        if gradients._room <= 0:
            gradients._empty_queue()
