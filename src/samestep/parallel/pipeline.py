"""The way of each bucket under "ddp" and "zero": accumulate, reduce to the owner, update, publish.

There are three schedules, which differ only in when a bucket is reduced.

- By default, during the step's last backward pass. Workers must start the same collectives in the same order before any
  knows which gradients the step has. So they start the buckets that the previous step with the same optimizers used,
  then tell each other what really happened, and reduce the rest. With `bitwise`, all of it waits until they have told.
- With `shard_gradients`, in the same way but during every backward pass.
- With `in_backward`, during a backward pass that was put off until they had told each other what it will bring.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.dividing import Division, round_of
from samestep.optim.core.shards import own_rows
from samestep.parallel.buckets import Bucket, Reduction, Sharing
from samestep.parallel.gradients import Backward, Gradients, Parts, Tally, Turn
from samestep.parallel.sharding import Sharding
from samestep.parallel.sums import Lane, indices_of, mask_of
from samestep.tensors import dense_strides, row_count
from samestep.workers import Workers

_MOST_IN_FLIGHT = 2  # of buckets that hold copies: one travels while the next is made
_MOST_LAYOUTS = 8


class Forecast(NamedTuple):
    """What a step is expected to do, in the terms of `Tally`. All workers hold the same one."""

    parameters: int = 0
    last_calls: int = 0
    passes: int = 1


class Pipeline(Gradients):
    """Reduces gradients and publishes weights, bucket by bucket."""

    # While a backward pass keeps no gradient: the parameters that it is run for, and what takes each reduced bucket.
    _streamed: set[int] | None
    _finished: Callable[[Bucket], None] | None

    def __init__(self, workers: Workers, sharding: Sharding, bitwise: bool) -> None:
        super().__init__(workers, sharding, bitwise)
        # Steps are told apart by the optimizers of the step before, which follows a GAN's two halves.
        self._previous = ""
        self._forecasts: dict[str, Forecast] = {}
        self._layouts: dict[int, list[Bucket]] = {}
        self._laid_out_for = sharding.plan

    def share_out(self, divisions: Mapping[Tensor, Division]) -> dict[Tensor, range]:
        if self._counts or self._passes:  # What some workers have started by the old plan, all must finish by it.
            self.tally()
            self.drain()
        own = super().share_out(divisions)
        for parameter, rows in own.items():
            index = self._sharding.index[parameter]
            if rows:
                self._reduced.cut(index, partial(own_rows, rows=rows))
            else:
                self._reduced.take(index)
        return own

    def backward(self, job: Backward) -> None:
        if self._workers.world_size == 1:
            super().backward(job)
            return
        self._turn = job.turn
        self._last_calls += job.turn.is_last
        self._passes = job.turn.lane.pass_number + 1
        every = self.reduces_every_backward and not self.holds_back
        if every or (job.turn.is_last and self._last_calls == self._forecast().last_calls):
            self._line_up_expected()
        try:
            super().backward(job)
        finally:
            # Here on every worker, even one with nothing to add, so that no collective of the script's comes between.
            self._start_ready(everything=True)
        if every:
            self.hide()
            self._reduce_rest(Tally.union(self._workers.exchange("engine.backward", self.tally())), -1)
            self._lined_up = False
            self.show()

    def end_pass(self, number: int) -> None:
        if number + 1 >= self._forecast().passes and not self.reduces_every_backward:
            self._line_up_expected()
            self._start_ready(everything=True)

    def tally(self) -> Tally:
        if not self.reduces_every_backward:
            self._line_up_expected()
            self._start_ready(everything=True)
        lanes = frozenset(self._own.lanes())
        return super().tally()._replace(lanes=lanes, last_calls=self._last_calls, passes=self._passes)

    def reduce(self, tally: Tally, wanted: int) -> None:
        if self._workers.world_size == 1:
            super().reduce(tally, wanted)
            return
        self._reduce_rest(tally, wanted)
        for index in indices_of(tally.present & wanted):
            self._keep(index, self._reduced.take(index), tally)
        self._whole_tally = tally
        self._learn(tally, wanted)

    def rehearse(self, job: Backward) -> None:
        """Runs a backward pass that keeps its graph and none of its gradients, so that `arrivals` can be read."""
        self._streamed = set()
        try:
            self._run(job, keep_graph=True)
        finally:
            self._streamed = None

    def tally_of(self, job: Backward, coming: Iterable[int]) -> Tally:
        """What `tally` would give after this backward pass alone."""
        turn, mask = job.turn, mask_of(coming)
        lanes = frozenset([turn.lane if self._bitwise else Lane()])
        return Tally(mask, mask, 0, lanes, int(turn.is_last), turn.lane.pass_number + 1)

    def stream(
        self,
        job: Backward | None,
        coming: Collection[int],
        tally: Tally,
        wanted: int,
        order: Sequence[int],
        deliver: Callable[[Parts], None],
        *,
        keep_graph: bool,
    ) -> None:
        """Runs a step's only backward pass, and hands each bucket to `deliver` as soon as it is reduced. None is kept.

        This worker's pass will bring the gradients in `coming`, and all workers' those in `tally`, roughly in `order`.
        """
        present = tally.present & wanted
        position = {index: number for number, index in enumerate(order)}
        buckets = self._buckets_after_message(present)
        buckets.sort(key=lambda bucket: max(position.get(index, -1) for index in bucket.indices))

        def finished(bucket: Bucket) -> None:
            totals = {index: self._reduced.take(index) for index in bucket.indices}
            deliver({i: self._as_part(i, total, tally) for i, total in totals.items() if present >> i & 1})

        self._streamed, self._finished = {index for bucket in buckets for index in bucket.indices}, finished
        self._line_up(buckets, sorted(tally.lanes), coming.__contains__)
        try:
            if job is not None:
                self._run(job, keep_graph=keep_graph)
            self._start_ready(everything=True)
            self.drain()
        finally:
            self._streamed, self._finished = None, None
            self._waiting.clear()
        if not keep_graph:
            self._learn(tally, wanted)

    def make_whole(self, indices: Iterable[int]) -> None:
        parameters, tally = self._sharding.parameters, self._whole_tally
        wholes = {}
        for index in (index for index in indices if index in self._cut):
            parameter, part = parameters[index], self._cut.pop(index)
            rows = self._sharding.rows[parameter]
            wholes[index] = whole = part.new_empty_strided(parameter.shape, dense_strides(parameter))
            if rows:
                (whole[rows.start : rows.stop] if whole.ndim else whole).copy_(part.to_dense())
        self._share(wholes)
        for index, whole in wholes.items():
            parameters[index].grad = self._as_given(index, whole, tally)

    def publish(self, indices: Iterable[int]) -> None:
        if rows := self._sharding.rows:
            parameters = self._sharding.parameters
            self._share({index: parameters[index].detach() for index in indices if parameters[index] in rows})

    def drain(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def clear(self, stepped: str = "") -> None:
        super().clear()
        if stepped and self._workers.world_size > 1:
            self._forecasts.setdefault(stepped, self._forecast())
            self._previous = stepped

    def state_dict(self) -> dict[str, Any]:
        """The forecasts decide the order of additions, so an exact resume needs them."""
        forecasts = {key: [f"{mask:x}", *counts] for key, (mask, *counts) in self._forecasts.items()}
        return {"parameters": len(self._sharding.parameters), "previous": self._previous, "forecasts": forecasts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("parameters") == len(self._sharding.parameters):
            self._previous = state["previous"]
            self._forecasts = {key: Forecast(int(mask, 16), *rest) for key, (mask, *rest) in state["forecasts"].items()}

    def _begin_update(self) -> None:
        super()._begin_update()
        self._turn, self._last_calls, self._passes = Turn(), 0, 0
        self._whole_tally = Tally()
        self._lined_up = False
        self._waiting: deque[tuple[Bucket, list[Lane], set[int]]] = deque()  # each with the gradients that it lacks
        self._lacking: dict[int, set[int]] = {}
        self._in_flight: deque[tuple[Reduction, Lane, int]] = deque()
        self._streamed = self._finished = None

    def _arrive(self, index: int, gradient: Tensor, turn: Turn) -> None:
        if self._streamed is None or index in self._streamed:
            super()._arrive(index, gradient, turn)

    def _have_arrived(self, indices: list[int]) -> None:
        if self._waiting:
            for index in indices:
                if (lacking := self._lacking.pop(index, None)) is not None:
                    lacking.discard(index)
            self._start_ready()

    # When to start which buckets

    def _forecast(self) -> Forecast:
        return self._forecasts.get(self._previous, Forecast())

    def _learn(self, tally: Tally, wanted: int) -> None:
        # A parameter that only some steps use (an expert) stays expected for as long as it is trained.
        idle = indices_of(self._forecast().parameters & wanted & ~tally.present)
        kept = mask_of(index for index in idle if self._sharding.parameters[index].requires_grad)
        self._forecasts[self._previous] = Forecast(tally.present & wanted | kept, tally.last_calls, tally.passes)

    def _line_up_expected(self) -> None:
        """Lets the buckets that can be foreseen start as soon as they are full."""
        waits_for_message = self.holds_back or (self._bitwise and not self.reduces_every_backward)
        if self._lined_up or waits_for_message or self._workers.world_size == 1:
            return
        self._lined_up, parameters = True, self._sharding.parameters
        expected = self._forecast().parameters
        if self.reduces_every_backward and not expected:  # Even the first step must not hold a whole gradient.
            expected = mask_of(index for index, parameter in enumerate(parameters) if parameter.requires_grad)
        lane = self._turn.lane if self._bitwise else Lane()
        self._line_up(self._buckets(expected), [lane], lambda index: parameters[index].requires_grad)

    def _buckets_after_message(self, unreduced: int) -> list[Bucket]:
        """A back end's sum may depend on the bucket, so a step that was held back takes those of one that was not."""
        expected = self._forecast().parameters if self.holds_back and not self._bitwise else 0
        return self._buckets(expected) + self._buckets(unreduced & ~expected)

    def _reduce_rest(self, tally: Tally, wanted: int) -> None:
        self._line_up(self._buckets_after_message(tally.unreduced & wanted), sorted(tally.lanes), lambda index: False)
        self._start_ready(everything=True)
        self.drain()

    def _line_up(self, buckets: list[Bucket], lanes: list[Lane], is_coming: Callable[[int], bool]) -> None:
        for bucket in buckets:
            lacking = set(filter(is_coming, bucket.indices))
            self._lacking.update(dict.fromkeys(lacking, lacking))
            self._waiting.append((bucket, lanes, lacking))

    def _buckets(self, mask: int) -> list[Bucket]:
        if not mask:
            return []
        self._sharding.follow_parameters()
        if self._laid_out_for is not self._sharding.plan or len(self._layouts) > _MOST_LAYOUTS:
            self._layouts, self._laid_out_for = {}, self._sharding.plan
        if mask not in self._layouts:
            groups = self._sharding.plan.buckets(indices_of(mask))
            self._layouts[mask] = [Bucket(group, self._sharding, self._workers) for group in groups]
        return self._layouts[mask]

    # One bucket's way

    @torch.no_grad()
    def _start_ready(self, everything: bool = False) -> None:
        while self._waiting and (everything or not self._waiting[0][2]):
            bucket, lanes, lacking = self._waiting.popleft()
            for index in lacking:
                del self._lacking[index]
            if self._workers.world_size == 1:
                self._pass_through(bucket)
                continue
            for lane in lanes:
                self._start(bucket, lane)

    def _pass_through(self, bucket: Bucket) -> None:
        assert self._finished is not None
        for index in bucket.indices:
            if (total := self._own.take(index)) is not None:
                self._reduced.add(index, total, Lane(), 0)
        self._finished(bucket)

    def _start(self, bucket: Bucket, lane: Lane) -> None:
        counts, start, places = None, 0, range(1)
        if self._bitwise:
            counts, start = self._tree_of(lane)
            first = start + sum(counts[: self._workers.rank])
            places = range(first, first + counts[self._workers.rank])
        columns = [self._own.take_lane(index, lane, places) for index in bucket.indices]
        addends = [dict(zip(bucket.indices, row, strict=True)) for row in zip(*columns, strict=True)]
        del columns
        reduction = Reduction(bucket, self._workers, addends, counts, start)
        self._in_flight.append((reduction, lane, start))
        while (reduction.holds_copies or self._finished is not None) and len(self._in_flight) >= _MOST_IN_FLIGHT:
            self._finish_oldest()

    def _by_rounds(self) -> bool:
        return self.in_rounds and not self.holds_back

    def _tree_of(self, lane: Lane) -> tuple[tuple[int, ...], int]:
        """How many micro-batches each worker adds to the next reduction, and the place of the first."""
        counts = self._counts[lane.pass_number]
        if not self._by_rounds():
            return counts, 0
        # What an earlier pass has left was held back, and so is of its only round.
        return round_of(counts, self._turn.number if lane.pass_number == self._turn.lane.pass_number else 0)

    def _places(self, turn: Turn) -> tuple[int, int]:
        if not self._by_rounds():
            return super()._places(turn)
        counts, start = round_of(turn.counts, turn.number)
        place = start + sum(counts[: self._workers.rank])
        return place, place

    @torch.no_grad()
    def _finish_oldest(self) -> None:
        reduction, lane, place = self._in_flight.popleft()
        bucket, sums = reduction.bucket, reduction.finish(whole_tree=not self._by_rounds())
        del reduction
        for flat, size in sums:
            for index, part in bucket.unpack_own(flat):
                self._reduced.add(index, part, lane if self._bitwise else Lane(), place, size=size)
            place += size
        if self._finished is not None:
            self._finished(bucket)

    def _keep(self, index: int, total: Tensor | None, tally: Tally) -> None:
        if self._sharding.parameters[index] in self._sharding.rows:
            self._cut[index] = self._as_part(index, total, tally)
        else:
            super()._keep(index, total, tally)

    def _as_part(self, index: int, total: Tensor | None, tally: Tally) -> Tensor:
        """A finished sum, or an empty tensor if this worker updates no row of the parameter."""
        plan, parameter = self._sharding.plan, self._sharding.parameters[index]
        if total is None:
            return parameter.new_empty(0, dtype=plan.gradient_dtype(index))
        has_all_rows = len(plan.state_rows(index, self._workers.rank)) == row_count(parameter.shape)
        return self._as_given(index, total, tally) if has_all_rows else total

    def _share(self, wholes: dict[int, Tensor]) -> None:
        in_flight: deque[Sharing] = deque()
        for bucket in self._buckets(mask_of(wholes)):
            in_flight.append(bucket.start_sharing({index: wholes[index] for index in bucket.indices}))
            if len(in_flight) >= _MOST_IN_FLIGHT:
                in_flight.popleft().finish()
        for sharing in in_flight:
            sharing.finish()
