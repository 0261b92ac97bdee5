"""One step as a state machine: begun, in a pass, in a micro-batch, reduced, updated, ended."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.data.seeds import Generators
from samestep.data.share import MicroBatch, Share
from samestep.dividing import places_of
from samestep.parallel.gradients import Backward, Tally, Turn
from samestep.parallel.pipeline import Pipeline
from samestep.parallel.strategy import Strategy
from samestep.parallel.sums import Lane, indices_of
from samestep.precision import LossScale
from samestep.reporting import defer
from samestep.scalars import Scalar, is_one
from samestep.training.checks import Checks, digest
from samestep.training.in_backward import PutOff, Rehearsals, Unsuitable
from samestep.training.ledger import Ledger, Terms, Totals
from samestep.training.optimizers import Prepared
from samestep.training.profile import Stopwatch
from samestep.training.result import Skips, StepResult
from samestep.training.state import SPOILED, BegunStep, Holding, Position, StepState
from samestep.training.update import Reduced, Stream, Updater, check_step
from samestep.workers.metrics import check_same_data

T = TypeVar("T")

_LEFT_EARLY = (
    "the loop over a step's micro-batches was left before its end, so which samples trained depends on the number of "
    "workers: let it finish and skip a micro-batch with `continue`, or call engine.discard() and run it again"
)
_SAME_WORK = (
    "all workers computed the same gradient, so they train on the same samples, and the result is not that of a batch "
    "spread over them. The engine seeds all alike: use a prepared loader, or draw the whole batch on every worker and "
    "keep batch[engine.rank::engine.world_size]"
)


class Report(NamedTuple):
    """What a worker tells the others before an update."""

    terms: Terms
    tally: Tally
    data: int  # the global batch's fingerprint
    settings: int  # a digest
    passes: int
    work: int | None
    doubts: set[str]
    error: str
    put_off: Tally | None  # what a backward pass that is yet to run will add
    order: list[int]  # of its gradients; only from the main worker


class Ending(NamedTuple):
    """What a worker tells the others at the end of a step."""

    holding: Holding
    settings: int
    unmerged_passes: int
    doubts: set[str]
    loop: Any  # the loop's own news


class Members(NamedTuple):
    """The parts of an engine that a step works with, besides those of its strategy."""

    loss_scale: LossScale
    generators: Generators
    checks: Checks
    stopwatch: Stopwatch


class StepMachine:
    """Owns a step's state, and moves it on. The loop, a step and the engine ask it for each transition."""

    def __init__(
        self, strategy: Strategy, members: Members, models: Mapping[str, nn.Module], device: torch.device | None
    ) -> None:
        """`device` is where a step's numbers are kept so that nothing waits for it, or `None` for the host."""
        self._workers, self._peers, self._sharding = strategy.workers, strategy.peers, strategy.sharding
        self._gradients, self._buffers = strategy.gradients, strategy.buffers
        self._loss_scale, self._generators, self._checks, self._stopwatch = members
        self._bitwise = bitwise = strategy.settings.bitwise
        self._rehearsals = Rehearsals(self._sharding, models)
        self._state = StepState(only_in_steps="bitwise=True" if bitwise else "")
        self._ledger = Ledger(self._peers, device, bitwise)
        self._updater = Updater(self._sharding, self._gradients, self._loss_scale, self._ledger.number)
        self._optimizers: dict[Optimizer, Prepared] = {}
        self._unscaled: Reduced | None = None
        self._put_off: PutOff | None = None
        self._doubts: set[str] = set()
        self._left_early = False
        self._uncompared: dict[str, str] = {}  # the settings of updates that came after their step's message
        self._is_counted = False  # whether the checks know of the step under way
        self.skips = Skips(device)
        self.latest: StepResult | None = None

    # What others may know

    @property
    def batch(self) -> MicroBatch | None:
        return self._state.batch

    @property
    def in_step(self) -> bool:
        return self._state.position is not Position.OUTSIDE

    @property
    def shares_gradients(self) -> bool:
        return self._peers.world_size == self._workers.world_size > 1

    def allow(self, call: str) -> None:
        self._state.allow(call)

    def fingerprint_for(self, call: str) -> int:
        return self._state.fingerprint_for(call)

    @property
    def optimizers(self) -> Collection[Prepared]:
        return self._optimizers.values()

    # Setting up

    def add_optimizer(self, prepared: Prepared) -> None:
        self._optimizers[prepared.driven.optimizer] = prepared
        prepared.driven.attach(self, self._workers.world if self.shares_gradients else None)
        self._hold_back_if([1])

    def refresh(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer].refresh()

    def train_only_in_steps(self, because: str) -> None:
        self._state.only_in_steps = because

    def restored(self) -> None:
        """A checkpoint has replaced the weights and the optimizers' state."""
        if self._state.holding is Holding.HALF_APPLIED:
            self._clear()

    # A step and its passes

    def begin(self, index: int, share: Share) -> BegunStep:
        state = self._state
        state.step, state.plain = BegunStep(index, share), None
        self._generators.move_to("step", index)
        self._begin_checks(index + 1)
        return state.step

    def micro_batches_of(self, share: Share) -> list[MicroBatch]:
        """This worker's, and then fillers if all workers must run equally many."""
        own, rank = len(share.sizes), self._workers.rank
        length = max(share.counts) if self._gradients.reduces_every_backward else own
        places = places_of(share.counts, rank, self._gradients.in_rounds)
        pairs = [*zip(share.sizes, places, strict=True), *[(0, sum(share.counts))] * (length - own)]
        return [MicroBatch(share, size, place, n >= own, n == length - 1) for n, (size, place) in enumerate(pairs)]

    def run_pass(self, step: BegunStep, share: Share, records: list[MicroBatch], batches: Iterable[T]) -> Iterator[T]:
        state = self._state
        if state.step is not step or state.micro_batch is not None:
            raise RuntimeError("iterate a step only in its own turn of the steps loop, and one pass after the other")
        number, step.passes = step.passes, step.passes + 1
        lane = Lane(number - step.passes_at_update)
        counts = tuple(share.counts if self._peers is self._workers else [len(records)])
        if lane.pass_number == 0:
            self._hold_back_if(counts)
        self._gradients.begin_pass(lane.pass_number, counts)
        self._buffers.begin_pass(counts, self._gradients.in_rounds)
        self._checks.begin_pass()
        try:
            for own_number, (record, batch) in enumerate(zip(records, batches, strict=True)):
                self._generators.move_to("micro-batch", step.index, number, record.place)
                state.micro_batch, state.plain = record, None
                state.turn = Turn(lane, counts, own_number, record.is_last)
                self._buffers.begin_micro_batch()
                yield batch
                self._buffers.end_micro_batch(record.is_filler)
        except GeneratorExit:
            if state.step is step:
                self._left_early |= state.turn.lane.call > 0 or state.turn.number > 0
                try:
                    self._buffers.end_micro_batch(record.is_filler)
                    self._end_pass(step, lane)
                except Exception as error:  # This may be a finaliser, which cannot raise.
                    defer(error)
            raise
        except BaseException:
            state.micro_batch, self._left_early = None, True
            raise
        self._end_pass(step, lane)

    @contextmanager
    def plain_batch(self, batch: MicroBatch, unit: float) -> Iterator[None]:
        """Held while the body of a plain loop has `batch`."""
        state = self._state
        outer, state.plain, state.plain_unit = state.plain, batch, unit
        may_train = state.step is None and not state.only_in_steps
        accumulating = state.holding is Holding.SUMS
        try:
            with self._buffers.plain_batch(batch.is_filler, accumulating) if may_train else nullcontext():
                yield
        finally:
            if state.plain is batch:
                state.plain = outer if outer is not None and outer.is_open else None
            batch.is_open = False

    def end(self, news: T) -> list[T]:
        """Ends a step, with one message that also carries each worker's `news`."""
        state = self._state
        assert state.step is not None
        index, state.step, state.micro_batch = state.step.index, None, None
        self._checks.stop()
        settings, self._uncompared = self._uncompared, {}
        own = Ending(state.holding, digest(settings), self._buffers.unmerged_passes, self._take_doubts(), news)
        with self._stopwatch.span("communication"):
            everyone = self._workers.exchange("the end of a step", own)
            peers = everyone if self._peers is self._workers else [own]
            if any(each.holding is Holding.HALF_APPLIED for each in everyone):
                state.holding = Holding.HALF_APPLIED
                state.allow("steps")
            if any(each.holding is not Holding.NOTHING for each in everyone):
                raise RuntimeError(
                    f"step {index} called engine.backward but not engine.step: call it after the micro-batch loop, or "
                    "engine.discard() to go on without an update. To accumulate gradients, raise the loader's "
                    "batch_size and keep micro_batch_size"
                )
            self._checks.compare_settings(settings, [each.settings for each in peers])
            self._raise_doubts(each.doubts for each in peers)
            if len({each.unmerged_passes for each in peers}) > 1:
                self._buffers.forget()  # A pass that only some workers made was a look at the data.
            elif own.unmerged_passes:
                self._merge_buffers()
        self._clear()
        return [each.loop for each in everyone]

    def abandon(self) -> None:
        """Drops a step that was left. It sends nothing, since the other workers may be anywhere."""
        self._state.step = self._state.micro_batch = None
        self._checks.stop()
        self._buffers.forget()
        self._doubts, self._uncompared = set(), {}
        if self._state.holding is not Holding.HALF_APPLIED:
            self._clear()

    def compare_workers(self) -> None:
        """Checks that the workers hold the same, and repairs or raises where they do not."""
        self._checks.compare_copies()
        if self._peers.world_size > 1 and self._checks.is_on:
            settings = self._settings(self._optimizers.values(), None, read_devices=True)
            self._checks.compare_settings(settings, self._peers.exchange("a comparison of settings", digest(settings)))

    # The engine's calls

    def backward(self, loss: torch.Tensor, weight: Scalar | None) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            given = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"backward needs the loss as a tensor of one element, and got {given}: take its mean")
        state = self._state
        state.allow("backward")
        batch, unit, turn = self._current_batch()
        key = batch or object()
        self._let_absorb(batch, unit, weight)
        if batch is not None and batch.is_filler:
            weight = 0.0
        else:
            weight = self._ledger.checked_weight(key, (batch.size if batch else 1) if weight is None else weight)
        job = self._job(loss, weight, unit, turn)
        if batch is None and state.holding is Holding.NOTHING:
            self._begin_checks(None)
            self._gradients.work = 0 if self._checks.is_due and self.shares_gradients else None
        if self._gradients.holds_back and state.holding is Holding.NOTHING:
            self._put_off = PutOff.of(job)
            self._gradients.show(i for i, each in enumerate(self._sharding.parameters) if each.requires_grad)
        else:
            self._catch_up()
            self._run(job)
        state.holding = Holding.SUMS
        state.turn = state.turn._replace(lane=state.turn.lane._replace(call=state.turn.lane.call + 1))
        self._ledger.add(key, weight, unit, loss)

    def unscale(self, optimizers: Sequence[Optimizer]) -> None:
        prepared = self._looked_up(optimizers)
        self._state.allow("unscale")
        if self._unscaled is None:
            everything = (1 << len(self._sharding.parameters)) - 1
            reduced, _ = self._reduce("unscale", {}, everything, may_stream=False)
            self._unscaled = self._updater.unscale(reduced, prepared)
            self._state.holding = Holding.REDUCED

    def step(self, optimizers: Sequence[Optimizer], clip_norm: float | None) -> StepResult:
        state, prepared = self._state, self._looked_up(optimizers)
        wanted = check_step(prepared, clip_norm)
        state.allow("step")
        self._begin_checks(None)
        settings = self._settings(prepared, clip_norm, self._checks.is_due) if self._peers.world_size > 1 else {}
        if self._unscaled is None:
            reduced, stream = self._reduce("step", settings, wanted, all(each.in_backward for each in prepared))
        else:
            reduced, stream = self._unscaled, None
            self._uncompared |= settings
        self._checks.compare_weights()
        with self._stopwatch.span("update"):
            if stream is None:
                self.latest = self._updater.step(prepared, clip_norm, reduced)
            else:
                self.latest = self._updater.step_in_backward(prepared, clip_norm, reduced, stream)
            self._clear(" ".join(each.name for each in prepared))
        if state.step is not None:
            state.step.passes_at_update = state.step.passes
        self.skips.count(self.latest)
        return self.latest

    def discard(self) -> None:
        state = self._state
        state.allow("discard")
        if any(each.driven.absorbs_gradients for each in self._optimizers.values()):
            raise ValueError("combined_accum keeps no gradient, which engine.discard needs: drop one of the two")
        with self._stopwatch.span("communication"):
            self._gradients.tally()  # Reductions that some workers have started must be started by all.
            passes = self._peers.exchange("engine.discard", self._buffers.unmerged_passes)
            self._gradients.drain()
            if len(set(passes)) > 1:
                self._buffers.forget()
            self._merge_buffers()
        for each in self._optimizers.values():
            each.driven.forget()
        self._clear()
        if state.step is not None:
            state.step.passes = state.step.passes_at_update

    # The inside

    def _begin_checks(self, number: int | None) -> None:
        """Without a `steps` loop, each update is a step."""
        if number is not None or (self._state.step is None and not self._is_counted):
            self._checks.begin_step(number)
            self._gradients.checking, self._is_counted = self._checks.is_due, True

    def _end_pass(self, step: BegunStep, lane: Lane) -> None:
        self._state.micro_batch, self._state.turn = None, Turn()
        self._generators.move_to("step", step.index, step.passes)
        self._doubts.update(self._checks.end_pass())
        if self._state.holding is not Holding.REDUCED:
            self._gradients.end_pass(lane.pass_number)

    def _hold_back_if(self, counts: Sequence[int]) -> None:
        """A backward pass is put off only where it may be each worker's only one. Otherwise that saves nothing."""
        self._gradients.holds_back = max(counts) == 1 and any(each.in_backward for each in self._optimizers.values())

    def _current_batch(self) -> tuple[MicroBatch | None, float, Turn]:
        state = self._state
        if state.micro_batch is not None:
            return state.micro_batch, state.micro_batch.share.samples, state.turn
        if state.step is not None and (state.plain is None or self._bitwise):
            raise RuntimeError(
                "engine.backward belongs inside `for batch in step`, or its loss would count once for each worker: "
                "add a term such as a regulariser to each micro-batch's loss"
            )
        return state.plain, 1.0 if state.plain is None else state.plain_unit, Turn()

    def _job(self, loss: torch.Tensor, weight: Scalar, unit: float, turn: Turn) -> Backward:
        if not (isinstance(weight, torch.Tensor) or weight > 0 or self._gradients.runs_every_backward):
            return Backward(None, 0.0, turn)
        if not loss.requires_grad:
            raise RuntimeError("this loss has no gradient: compute it outside no_grad, from parameters that train")
        early, late = self._split(weight / unit)
        if is_one(early):
            return Backward(loss, late, turn)
        early = early.to(loss.device) if isinstance(early, torch.Tensor) else early
        return Backward((loss.float() if loss.element_size() < 4 else loss) * early, late, turn)

    def _split(self, factor: Scalar) -> tuple[Scalar, Scalar]:
        """What multiplies the loss before the backward pass, and what multiplies the gradients after it."""
        if isinstance(factor, torch.Tensor) or factor == 0:
            return self._loss_scale.value, factor  # Afterwards, a weight of 0 can still discard a NaN.
        if factor > 1 and self._loss_scale.enabled:
            return self._loss_scale.value, factor  # A count of tokens would overflow fp16.
        return self._loss_scale.value * factor, 1.0

    def _run(self, job: Backward) -> None:
        try:
            self._gradients.backward(job)
        except BaseException:
            if self._gradients.is_spoiled:
                self._state.holding = Holding.SPOILED
            raise

    def _catch_up(self) -> None:
        """Runs the backward pass that was put off, in the ordinary way."""
        put_off, self._put_off = self._put_off, None
        if put_off is not None:
            try:
                with put_off.drawing_as_then():
                    self._run(put_off.job)
            except BaseException:
                self._state.holding = Holding.SPOILED  # Its weight has been counted.
                raise

    def _let_absorb(self, batch: MicroBatch | None, unit: float, weight: Scalar | None) -> None:
        """With `combined_accum`, an optimizer takes each gradient as it arrives, so it must know the scale by then."""
        for each in (each for each in self._optimizers.values() if each.driven.absorbs_gradients):
            if weight is not None or batch is None:
                raise ValueError(
                    "combined_accum must know a step's total weight in advance: take batches from a prepared loader "
                    "and call backward without weight=, or drop combined_accum"
                )
            each.refresh()
            take = partial(each.driven.update, scale=self._loss_scale.value * batch.share.samples / unit, skipped=False)
            self._gradients.takers |= dict.fromkeys(each.indices, take)

    def _looked_up(self, optimizers: Sequence[Optimizer]) -> list[Prepared]:
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer) or optimizer not in self._optimizers:
                raise ValueError(
                    f"this {type(optimizer).__name__} is not a prepared optimizer: pass it to engine.prepare_optimizer"
                )
            self._optimizers[optimizer].refresh()
        return [self._optimizers[optimizer] for optimizer in optimizers]

    def _settings(self, prepared: Iterable[Prepared], clip_norm: float | None, read_devices: bool) -> dict[str, str]:
        each_optimizer = {each.name: each.settings(read_devices) for each in prepared}
        settings = {"the optimizers to step": ", ".join(each_optimizer), "clip_norm": str(clip_norm)}
        for own in each_optimizer.values():
            settings |= own
        return settings | self._checks.frozen()

    def _reduce(
        self, call: str, settings: dict[str, str], wanted: int, may_stream: bool
    ) -> tuple[Reduced, Stream | None]:
        """The step's message, and the sum over workers. Where it returns a stream, that is yet to make the sum."""
        state = self._state
        share = state.step.share if state.step else state.plain.share if state.plain else None
        settings, self._uncompared = self._uncompared | settings, {}
        may_stream &= self._gradients.holds_back
        if not may_stream:
            self._catch_up()
        own = self._report(share, digest(settings), wanted if may_stream else None)
        with self._stopwatch.span("communication"):
            everyone = self._peers.exchange(f"engine.{call}", own)
            if errors := [(rank, each.error) for rank, each in enumerate(everyone) if each.error]:
                state.holding = Holding.SPOILED
                raise RuntimeError(errors[0][1] + (f" (on worker {errors[0][0]})" if len(everyone) > 1 else ""))
            self._check_reports(everyone, settings)
            totals = self._totals(call, everyone, share)
            tally, stream = Tally.union([each.tally for each in everyone]), None
            if put_off := [each.put_off for each in everyone if each.put_off is not None]:
                coming = Tally.union(put_off)
                if not tally.present and len(coming.lanes) == 1:
                    stream = partial(self._stream, own.put_off, coming, wanted, everyone[0].order)
                else:  # Some worker has sums already, so there is no memory to save.
                    self._catch_up()
                    self._gradients.hide()
                    tally = Tally.union(self._peers.exchange(f"engine.{call}", self._gradients.tally()))
            if stream is None:
                self._gradients.reduce(tally, wanted)
            self._merge_buffers()
        return Reduced(totals, self._loss_scale.value * totals.units), stream

    def _report(self, share: Share | None, settings: int, to_stream: int | None) -> Report:
        state, gradients = self._state, self._gradients
        error = SPOILED if state.holding is Holding.SPOILED else ""
        coming, order = None, []
        try:
            gradients.hide()
        except RuntimeError as edited:
            error = str(edited)
        if self._put_off is not None and to_stream is not None and not error:
            assert isinstance(gradients, Pipeline)
            try:
                order = self._rehearsals.arrivals(gradients, self._put_off, to_stream)
                coming = gradients.tally_of(self._put_off.job, order)
            except Unsuitable as obstacle:
                error = f"in_backward=True cannot work with {obstacle}, or leave in_backward out"
        doubts = self._take_doubts()
        if self._left_early and (self._bitwise or self.shares_gradients):
            doubts.add(_LEFT_EARLY)
        data, passes = share.fingerprint if share else 0, state.step.passes if state.step else 0
        order = order if self._peers.is_main else []
        return Report(
            self._ledger.terms(),
            gradients.tally(),
            data,
            settings,
            passes,
            gradients.work,
            doubts,
            error,
            coming,
            order,
        )

    def _check_reports(self, everyone: list[Report], settings: dict[str, str]) -> None:
        if len(everyone) > 1:
            check_same_data([each.data for each in everyone])
            self._checks.compare_settings(settings, [each.settings for each in everyone])
            if everyone[0].work and len({each.work for each in everyone}) == 1:
                self._checks.tell(_SAME_WORK)
            if len({each.passes for each in everyone}) > 1:
                self._checks.doubt(
                    "the workers have iterated this step unequally often, and each pass draws other random numbers: "
                    "iterate it on all workers or on none"
                )
        self._raise_doubts(each.doubts for each in everyone)

    def _totals(self, call: str, everyone: list[Report], share: Share | None) -> Totals:
        if not any(each.terms for each in everyone):
            if self._peers is not self._workers and self._state.step and share and not share.sizes:
                return Totals(0.0, 0.0, 0.0)  # A worker that trains its own copy, and has no samples this time.
            self._gradients.drain()
            self._clear()
            raise RuntimeError(f"engine.{call} has no gradients to work on: call engine.backward(loss) before it")
        totals = self._ledger.totals([each.terms for each in everyone])
        is_global = share is not None and self._peers.world_size == len(share.counts)
        if self._gradients.takers and share is not None and is_global and totals.weight != share.samples:
            raise RuntimeError(
                f"combined_accum has taken in gradients of weight {totals.weight:g} as if they were this batch's "
                f"{share.samples} samples: call backward on every micro-batch and step once for each batch, or drop "
                "combined_accum"
            )
        return totals

    def _stream(
        self, own: Tally | None, everyone: Tally, wanted: int, order: list[int], deliver: Any, runs_again: bool
    ) -> None:
        assert isinstance(self._gradients, Pipeline)
        put_off, coming = self._put_off, set(indices_of(own.present if own else 0))
        self._state.holding = Holding.SPOILED if runs_again else Holding.HALF_APPLIED  # unless the update is finished
        with put_off.drawing_as_then() if put_off else nullcontext():
            job = put_off.job if put_off else None
            self._gradients.stream(job, coming, everyone, wanted, order, deliver, keep_graph=runs_again)

    def _take_doubts(self) -> set[str]:
        doubts, self._doubts, self._gradients.doubts = self._doubts | self._gradients.doubts, set(), set()
        return doubts

    def _raise_doubts(self, everyone: Iterable[set[str]]) -> None:
        for doubt in sorted(set().union(*everyone)):
            self._checks.doubt(doubt)

    def _merge_buffers(self) -> None:
        self._buffers.merge(plain=self._state.step is None and not self._state.only_in_steps)
        self._checks.buffers_merged()

    def _clear(self, stepped: str = "") -> None:
        """Forgets the gradients, weights and losses since the last update."""
        self._gradients.clear(stepped)
        self._gradients.work = None
        self._ledger.clear()
        self._state.holding, self._unscaled, self._put_off, self._left_early = Holding.NOTHING, None, None, False
        self._is_counted &= not stepped
        self._hold_back_if([1])
        torch.clear_autocast_cache()  # An autocast block around the whole loop would keep its copies of old weights.
