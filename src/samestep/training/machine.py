"""One step as a state machine: begun, in a pass, in a micro-batch, reduced, updated, ended."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.data.held import share_of
from samestep.data.seeds import Generators
from samestep.data.share import MicroBatch, Share
from samestep.dividing import places_of
from samestep.parallel.gradients import Backward, EditedGradient, Parts, Tally, Turn
from samestep.parallel.strategy import Strategy
from samestep.parallel.sums import Lane
from samestep.precision import LossScale
from samestep.reporting import defer, warn
from samestep.scalars import Scalar
from samestep.training import logbook
from samestep.training.agreement import Agreement, Ending, Report
from samestep.training.average import Average
from samestep.training.checks import Checks
from samestep.training.in_backward import PutOff, Unsuitable
from samestep.training.ledger import Ledger, Totals, scaled_backward
from samestep.training.notes import NoteForException, describe_cut
from samestep.training.optimizers import Prepared
from samestep.training.profile import Stopwatch
from samestep.training.result import Skips, StepResult
from samestep.training.state import SPOILED, BegunStep, Holding, Pass, Position, StepState
from samestep.training.update import Reduced, Stream, Updater, check_step

T = TypeVar("T")

_FILLER_COUNTED = (
    "this worker had no sample of a batch, and got a filler that repeats another worker's. A metric or a sum of your "
    "own counts those samples twice: skip it `if engine.is_filler`, or use engine.evaluate"
)
_OUT_OF_PROPORTION = (
    "the loaders' batches of this step cannot be cut in the same proportions, so a mean over a later loader's samples "
    "is not that of its whole batch: divide each loss's sum by its step.total and pass reduction='sum', or make each "
    "batch_size a multiple of the first loader's, with drop_last=True"
)
_LEFT_EARLY = (
    "the loop over a step's micro-batches was left before its end, so which samples trained depends on the number of "
    "workers: let it finish and skip a micro-batch with `continue`, or call engine.discard() and run it again"
)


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
        self._workers, self.peers, self._sharding = strategy.workers, strategy.peers, strategy.sharding
        self._gradients, self._buffers = strategy.gradients, strategy.buffers
        self._loss_scale, self._generators, self._checks, self._stopwatch = members
        self._bitwise = bitwise = strategy.settings.bitwise
        self._agreement = Agreement(self._workers, self.peers, self._checks)
        self._put_off = PutOff(self._sharding, self._gradients, models)
        self._state = StepState(only_in_steps="bitwise=True" if bitwise else "")
        self._ledger = Ledger(self.peers, device, bitwise)
        self._updater = Updater(self._sharding, self._gradients, self._loss_scale, self._ledger.number)
        self._optimizers: dict[Optimizer, Prepared] = {}
        self._averages: list[Average] = []
        self._unscaled: Reduced | None = None
        self._left_early = False
        self._error = ""  # what the next update is to raise on all workers
        self._is_counted = False  # whether the checks know of the step under way
        self._times_asked = 0  # for the current batch, by calls that know what to do with a filler
        self.skips = Skips(device)
        self.latest: StepResult | None = None

    # What others may know

    @property
    def batch(self) -> MicroBatch | None:
        self._times_asked += 1
        return self._state.batch

    @property
    def in_step(self) -> bool:
        return self._state.position is not Position.OUTSIDE

    @property
    def in_micro_batch(self) -> bool:
        return self._state.position is Position.IN_MICRO_BATCH

    @property
    def is_replaying(self) -> bool:
        return self._state.is_replay and self._state.micro_batch is not None and self._state.plain is None

    @property
    def holds_gradients(self) -> bool:
        return self._state.holding is not Holding.NOTHING

    @property
    def has_average_applied(self) -> bool:
        return bool(self._state.applied)

    @property
    def shares_gradients(self) -> bool:
        return self.peers.world_size == self._workers.world_size > 1

    @property
    def checks_closely(self) -> bool:
        return self._checks.is_due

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
        device = self._sharding.parameters[prepared.indices[0]].device if prepared.indices else self._workers.device
        prepared.driven.attach(self, self.peers.group_for(device) if self.shares_gradients else None)
        self._gradients.holds_back |= prepared.in_backward

    def add_average(self, average: Average) -> None:
        self._averages.append(average)

    @contextmanager
    def average_applied(self, name: str) -> Iterator[None]:
        self._state.applied.append(name)
        try:
            yield
        finally:
            self._state.applied.remove(name)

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
        state.step, state.plain = BegunStep(index, share, share, share.samples, sum(share.counts)), None
        self._generators.move_to("step", index)
        self._begin_checks(index + 1)
        return state.step

    def micro_batches_of(self, share: Share) -> list[MicroBatch]:
        """This worker's, and then fillers if all workers must run equally many."""
        own, rank = len(share.sizes), self._workers.rank
        length = max(share.counts) if share.lockstep or self._gradients.reduces_every_backward else own
        places = places_of(share.counts, rank, self._gradients.in_rounds)
        pairs = [*zip(share.sizes, places, strict=True), *[(0, sum(share.counts))] * (length - own)]
        return [MicroBatch(share, size, place, n >= own, n == length - 1) for n, (size, place) in enumerate(pairs)]

    def cut(self, step: BegunStep, batch: Any, micro_batch_size: int | None) -> Share:
        """For `step.over`."""
        self._allow_in(step, "over")
        if self._bitwise and micro_batch_size is None:
            raise ValueError("bitwise=True needs micro_batch_size: pass one to step.over")
        share = share_of(batch, micro_batch_size, self._workers, self._gradients.in_rounds)
        self._agreement.note_batch(share.fingerprint)
        step.samples, step.micro_batches = step.samples + share.samples, step.micro_batches + sum(share.counts)
        step.held.append(share.trace.sketch)
        return share

    def preview(self, step: BegunStep, pairs: Iterable[tuple[MicroBatch, T]]) -> Iterator[tuple[MicroBatch, T]]:
        """Each pair under the seed that its micro-batch will have in the next pass, which this does not count as."""
        self._allow_in(step, "total")
        with self._generators.borrowed():
            for record, data in pairs:
                self._generators.visit("micro-batch", step.index, step.passes, record.place)
                yield record, data

    def run_pass(self, step: BegunStep, share: Share, records: list[MicroBatch], data: Iterable[T]) -> Iterator[T]:
        current = self._begin_pass(step, share)
        try:
            for number, (record, each) in enumerate(zip(records, data, strict=True)):
                with self.micro_batch(current, number, record):
                    yield each
        except GeneratorExit:
            if self._state.current is current:
                self._left_early |= current.has_gradients
                try:
                    with self._generators.in_finaliser():
                        self._end_pass(current)
                except Exception as error:  # This may be a finaliser, which cannot raise.
                    defer(error)
                NoteForException(describe_cut(record, step.index))
            raise
        except BaseException:
            self._state.current = None
            self._left_early |= current.has_gradients
            raise
        self._end_pass(current)

    @contextmanager
    def global_pass(self, step: BegunStep, share: Share) -> Iterator[Pass]:
        """For `backward_global`, which visits each micro-batch twice in it."""
        self._state.allow("backward_global")
        self._ledger.expect("sum", None)
        current = self._begin_pass(step, share)
        try:
            yield current
        except BaseException:
            self._left_early |= current.has_gradients
            raise
        finally:
            self._end_pass(current)

    @contextmanager
    def micro_batch(self, current: Pass, number: int, record: MicroBatch, *, replay: bool = False) -> Iterator[None]:
        """Held while the script has this worker's micro-batch of this `number`. A `replay` leaves BatchNorm alone."""
        state = self._state
        self._generators.move_to("micro-batch", current.step.index, current.number, record.place)
        state.micro_batch, state.plain, state.is_replay = record, None, replay
        lane = current.turn.lane._replace(call=int(replay))  # Before a replay comes the backward pass of its loss.
        state.turn = Turn(lane, current.turn.counts, number, record.is_last)
        self._buffers.begin_micro_batch()
        try:
            yield
        except Exception as error:
            error.add_note(describe_cut(record, current.step.index))
            raise
        finally:
            if state.current is current:
                state.micro_batch = None
                self._buffers.end_micro_batch(record.is_filler or replay)

    @contextmanager
    def plain_batch(self, batch: MicroBatch, unit: float) -> Iterator[None]:
        """Held while the body of a plain loop has `batch`."""
        state = self._state
        outer, state.plain, state.plain_unit = state.plain, batch, unit
        may_train = state.step is None and not state.only_in_steps
        accumulating, times_asked = state.holding is Holding.SUMS, self._times_asked
        try:
            with self._buffers.plain_batch(batch.is_filler, accumulating) if may_train else nullcontext():
                yield
            if batch.is_filler and not batch.is_evaluated and times_asked == self._times_asked:
                warn(_FILLER_COUNTED)
        finally:
            if state.plain is batch:
                state.plain = outer if outer is not None and outer.is_open else None
            batch.is_open = False

    def end(self, news: T) -> list[T]:
        """Ends a step, with one message that also carries each worker's `news`."""
        state = self._state
        assert state.step is not None
        if state.applied:
            state.allow("steps")
        index, state.step, state.current, state.micro_batch = state.step.index, None, None, None
        self._checks.stop()
        self._agreement.note_doubts(self._gradients.take_doubts())
        with self._stopwatch.span("communication"):
            everyone = self._agreement.at_end(Ending(state.holding, self._buffers.unmerged_passes, news))
            if any(each.holding is Holding.HALF_APPLIED for each in everyone):
                state.holding = Holding.HALF_APPLIED
                state.allow("steps")
            if any(each.holding is not Holding.NOTHING for each in everyone):
                raise RuntimeError(
                    f"step {index} called engine.backward but not engine.step: call it after the micro-batch loop, or "
                    "engine.discard() to go on without an update. To accumulate gradients, raise the loader's "
                    "batch_size and keep micro_batch_size"
                )
            if any(passes := [each.unmerged_passes for each in everyone]):
                self._merge_buffers(passes)
        self._clear()
        return [each.news for each in everyone]

    def abandon(self) -> None:
        """Drops a step that was left. It sends nothing, since the other workers may be anywhere."""
        self._state.step = self._state.current = self._state.micro_batch = None
        self._checks.stop()
        self._buffers.forget()
        self._agreement.forget()
        if self._state.holding is not Holding.HALF_APPLIED:
            self._clear()

    def compare_workers(self) -> None:
        self._agreement.compare_workers(self.optimizers)

    def log(self, values: Mapping[str, Any], weight: Scalar | None) -> None:
        state = self._state
        if state.step is None:
            raise RuntimeError(
                "engine.log belongs inside `for step in engine.steps(...)`, since each value is kept with its step: "
                "log an epoch's results under `if step.ends_epoch`"
            )
        values, weight = logbook.checked(values, weight, self._ledger.number)
        if (batch := self.batch) is None:
            state.step.logbook.add(values, weight)
        elif not batch.is_filler and not self.is_replaying:
            state.step.logbook.add(values, float(batch.size) if weight is None else weight)

    # Gradients

    def backward(self, loss: torch.Tensor, weight: Scalar | None, reduction: str) -> None:
        _check_loss(loss, "backward")
        state = self._state
        state.allow("backward")
        batch, unit = self._current_batch()
        self._times_asked += 1
        if reduction == "mean" and batch is not None and not batch.share.in_proportion:
            warn(_OUT_OF_PROPORTION)
        if reduction == "sum" and weight is not None:
            raise ValueError("with reduction='sum' nothing is divided by the weights: leave weight= out")
        source = None if state.micro_batch is None else (state.micro_batch.share.fingerprint, unit, *state.turn.counts)
        self._ledger.expect(reduction, source)
        key = (batch or object()) if state.micro_batch is None else (source, state.micro_batch.place)
        self._let_absorb(batch, unit, weight, reduction)
        if batch is not None and batch.is_filler:
            weight = 0.0
        else:
            weight = self._ledger.checked_weight(key, (batch.size if batch else 1) if weight is None else weight)
        job = Backward(None, 0.0, state.turn)
        if isinstance(weight, torch.Tensor) or weight > 0 or self._runs_fillers():
            factor = weight / unit if reduction == "mean" else float(weight > 0)
            job = scaled_backward(loss, factor, self._loss_scale, state.turn)
        if batch is None and state.holding is Holding.NOTHING:
            self._begin_checks(None)
            self._gradients.work = 0 if self._checks.is_due and self.shares_gradients else None
        self._add(job, may_wait=True)
        self._ledger.add(key, weight, unit, loss)

    def backward_once(self, current: Pass, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The backward pass of a loss that every worker computes alike, of which only the first's counts."""
        self._generators.move_to("global loss", current.step.index, current.number)
        _check_loss(loss := compute(), "backward_global")
        self._let_absorb(None, 1.0, None, "sum")
        counts = float(self.peers.is_main)
        self._add(scaled_backward(loss, counts, self._loss_scale, current.turn), may_wait=False)
        self._ledger.add(object(), counts * current.step.latest.samples, 1.0, loss)
        return loss.detach()

    def backward_part(self, carrier: torch.Tensor | None) -> None:
        """Carries the gradient of such a loss on through one micro-batch. It has the loss scale in it already."""
        batch = self._state.micro_batch
        assert batch is not None
        is_needed = not batch.is_filler or self._runs_fillers()
        self._add(Backward(carrier if is_needed else None, float(not batch.is_filler), self._state.turn), False)

    def spoil(self, reason: str) -> None:
        """Has the next update raise on all workers."""
        self._error = reason

    def unscale(self, optimizers: Sequence[Optimizer]) -> None:
        prepared = self._looked_up(optimizers)
        self._state.allow("unscale")
        if self._unscaled is None:
            everything = (1 << len(self._sharding.parameters)) - 1
            reduced, _ = self._reduce("unscale", everything, may_stream=False)
            self._unscaled = self._updater.unscale(reduced, prepared)
            self._state.holding = Holding.REDUCED

    def step(self, optimizers: Sequence[Optimizer], clip_norm: float | None) -> StepResult:
        state, prepared = self._state, self._looked_up(optimizers)
        wanted = check_step(prepared, clip_norm)
        state.allow("step")
        self._begin_checks(None)
        self._agreement.note_settings(prepared, clip_norm)
        may_stream = self._gradients.holds_back and all(each.driven.updates_in_parts for each in prepared)
        may_stream &= any(each.in_backward for each in prepared)
        reduced, stream = (self._unscaled, None) if self._unscaled else self._reduce("step", wanted, may_stream)
        self._checks.compare_weights()
        with self._stopwatch.span("update"):
            index = state.step.index if state.step else None
            averaging = [each.before_update(self._updater.moving(prepared, reduced), index) for each in self._averages]
            if stream is None:
                self.latest = self._updater.step(prepared, clip_norm, reduced)
            else:
                self.latest = self._updater.step_in_backward(
                    prepared, clip_norm, reduced, partial(self._stream, stream)
                )
            self._clear(" ".join(each.name for each in prepared))
            for finish in averaging:
                finish(self.latest._skipped)
        if state.step is not None:
            state.step.passes_at_update = state.step.passes
            state.step.logbook.note_update()
        self.skips.count(self.latest)
        return self.latest

    def discard(self) -> None:
        state = self._state
        state.allow("discard")
        if any(each.driven.absorbs_gradients for each in self.optimizers):
            raise ValueError("combined_accum keeps no gradient, which engine.discard needs: drop one of the two")
        with self._stopwatch.span("communication"):
            self._gradients.tally()  # Reductions that some workers have started must be started by all.
            passes = self.peers.exchange("engine.discard", self._buffers.unmerged_passes)
            self._gradients.drain()
            self._merge_buffers(passes)
        for each in self.optimizers:
            each.driven.forget()
        self._clear()
        if state.step is not None:
            state.step.passes = state.step.passes_at_update
            state.step.logbook.discard()

    # The inside

    def _begin_checks(self, number: int | None) -> None:
        """Without a `steps` loop, each update is a step."""
        if number is not None or (self._state.step is None and not self._is_counted):
            self._checks.begin_step(number)
            self._gradients.checking, self._is_counted = self._checks.is_due, True

    def _allow_in(self, step: BegunStep, call: str) -> None:
        if self._state.step is not step:
            raise RuntimeError(f"call step.{call} only in that step's own turn of the steps loop")
        self._state.allow(call)

    def _begin_pass(self, step: BegunStep, share: Share) -> Pass:
        state, gradients = self._state, self._gradients
        if state.step is not step or state.current is not None:
            raise RuntimeError("iterate a step only in its own turn of the steps loop, and one pass after the other")
        counts = tuple(share.counts if self.peers is self._workers else [len(share.sizes)])
        if gradients.holds_back and max(counts) > 1:  # Putting off one of several backward passes would save nothing.
            self._catch_up()
            gradients.holds_back = False
        lane = Lane(step.passes - step.passes_at_update)
        state.current = Pass(step, step.passes, Turn(lane, counts, is_last=False))
        step.passes, step.latest = step.passes + 1, share
        gradients.begin_pass(lane.pass_number, counts)
        self._buffers.begin_pass(counts, gradients.in_rounds)
        self._checks.begin_pass()
        return state.current

    def _end_pass(self, current: Pass) -> None:
        state = self._state
        if state.current is not current:
            return
        state.current, state.micro_batch, state.turn = None, None, Turn()
        self._generators.move_to("step", current.step.index, current.step.passes)
        self._agreement.note_doubts(self._checks.end_pass(current.step.latest.lockstep))
        if state.holding is not Holding.REDUCED:
            self._gradients.end_pass(current.turn.lane.pass_number)

    def _current_batch(self) -> tuple[MicroBatch | None, float]:
        """What a loss is of, and the number of samples that its weight is taken as a part of."""
        state = self._state
        if state.micro_batch is not None:
            return state.micro_batch, state.micro_batch.share.samples
        if state.step is not None and (state.plain is None or self._bitwise):
            loop = "step" if state.step.share.samples else "step.over(whole_batch)"
            raise RuntimeError(
                f"engine.backward belongs inside `for batch in {loop}`, or its loss would count once for each worker: "
                "add a term such as a regulariser to each micro-batch's loss"
            )
        return state.plain, 1.0 if state.plain is None else state.plain_unit

    def _runs_fillers(self) -> bool:
        """Whether a backward pass may hold collectives, so that even one that counts for nothing must be run."""
        batch = self._state.batch
        return self._gradients.runs_every_backward or (batch is not None and batch.share.lockstep)

    def _add(self, job: Backward, may_wait: bool) -> None:
        state = self._state
        if may_wait and self._gradients.holds_back and state.holding is Holding.NOTHING:
            self._put_off.keep(job)
        else:
            self._catch_up()
            try:
                self._gradients.backward(job)
            except BaseException:
                state.holding = Holding.SPOILED if self._gradients.is_spoiled else state.holding
                raise
        state.holding = Holding.SUMS
        if state.current is not None:
            state.current.has_gradients = True
            state.turn = state.turn._replace(lane=state.turn.lane._replace(call=state.turn.lane.call + 1))

    def _catch_up(self) -> None:
        try:
            self._put_off.run()
        except Unsuitable as obstacle:  # A worker that has no micro-batch cannot know, so it goes in the message.
            self._put_off.forget()
            self.spoil(str(obstacle))
        except BaseException:
            self._state.holding = Holding.SPOILED  # Its weight has been counted.
            raise

    def _let_absorb(self, batch: MicroBatch | None, unit: float, weight: Scalar | None, reduction: str) -> None:
        """With `combined_accum`, an optimizer takes each gradient as it arrives, so it must know the scale by then."""
        for each in (each for each in self.optimizers if each.driven.absorbs_gradients):
            if reduction == "mean" and (weight is not None or batch is None):
                raise ValueError(
                    "combined_accum must know a step's total weight in advance: take batches from a prepared loader "
                    "and call backward without weight=, or drop combined_accum"
                )
            each.refresh()
            units = batch.share.samples / unit if batch and reduction == "mean" else 1.0
            take = partial(each.driven.update, scale=self._loss_scale.value * units, skipped=False)
            self._gradients.takers |= dict.fromkeys(each.indices, take)

    def _looked_up(self, optimizers: Sequence[Optimizer]) -> list[Prepared]:
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer) or optimizer not in self._optimizers:
                raise ValueError(
                    f"this {type(optimizer).__name__} is not a prepared optimizer: pass it to engine.prepare_optimizer"
                )
            self._optimizers[optimizer].refresh()
        return [self._optimizers[optimizer] for optimizer in optimizers]

    def _reduce(self, call: str, wanted: int, may_stream: bool) -> tuple[Reduced, Stream | None]:
        """The step's message, and the sum over workers. Where it returns a stream, that is yet to make the sum."""
        if not may_stream:
            self._catch_up()
        own = self._report(wanted)
        with self._stopwatch.span("communication"):
            # The gradients are hidden by now, and some may be on their way: after an error, only `discard` can go on.
            holding, self._state.holding = self._state.holding, Holding.SPOILED
            everyone = self._agreement.before_update(call, own)
            totals = self._totals(call, everyone)
            tally, stream = Tally.union([each.tally for each in everyone]), None
            if put_off := [each.put_off for each in everyone if each.put_off is not None]:
                coming = Tally.union(put_off)
                if not tally.present and len(coming.lanes) == 1:
                    stream = partial(self._put_off.stream, coming, wanted, everyone[0].order)
                    tally = coming
                else:  # Some worker has sums already, so there is no memory to save.
                    self._catch_up()
                    self._gradients.hide()
                    tally = Tally.union(self.peers.exchange(f"engine.{call}", self._gradients.tally()))
            if stream is None:
                self._gradients.reduce(tally, wanted)
            self._merge_buffers([])
            self._state.holding = holding
        return Reduced(totals, self._loss_scale.value * totals.units, present=tally.present), stream

    def _report(self, wanted: int) -> Report:
        state, gradients = self._state, self._gradients
        error = self._error or (SPOILED if state.holding is Holding.SPOILED else "")
        coming: Tally | None = None
        order: list[int] = []
        try:
            gradients.hide()
            if not error:
                coming, order = self._put_off.foresee(wanted)
        except (EditedGradient, Unsuitable) as obstacle:
            error = str(obstacle)
        self._agreement.note_doubts(gradients.take_doubts())
        if self._left_early and (self._bitwise or self.shares_gradients):
            self._agreement.note_doubts([_LEFT_EARLY])
        share = state.step.share if state.step else state.plain.share if state.plain else None
        data, passes = share.fingerprint if share else 0, state.step.passes if state.step else 0
        order = order if self.peers.is_main else []
        return Report(self._ledger.terms(), gradients.tally(), data, passes, gradients.work, error, coming, order)

    def _totals(self, call: str, everyone: list[Report]) -> Totals:
        state = self._state
        share = state.step.latest if state.step else state.plain.share if state.plain else None
        if not any(each.terms.rows for each in everyone):
            if self.peers is not self._workers and state.step and share and share.samples and not share.sizes:
                return Totals(math.nan, 0.0, 0.0)  # A worker that trains its own copy, and has no samples this time.
            self._gradients.drain()
            self._clear()
            raise RuntimeError(f"engine.{call} has no gradients to work on: call engine.backward(loss) before it")
        totals = self._ledger.totals([each.terms for each in everyone])
        is_mean_of_share = share and self.peers.world_size == len(share.counts) and everyone[0].terms.reduction != "sum"
        if self._gradients.takers and share and is_mean_of_share and totals.weight != share.samples:
            raise RuntimeError(
                f"combined_accum has taken in gradients of weight {totals.weight:g} as if they were this batch's "
                f"{share.samples} samples: call backward on every micro-batch and step once for each batch, or drop "
                "combined_accum"
            )
        return totals

    def _stream(self, stream: Stream, deliver: Callable[[Parts], None], runs_again: bool) -> None:
        self._state.holding = Holding.SPOILED if runs_again else Holding.HALF_APPLIED  # unless the update is finished
        stream(deliver, runs_again)

    def _merge_buffers(self, unmerged_passes: Sequence[int]) -> None:
        if len(set(unmerged_passes)) > 1 and self.shares_gradients:
            self._buffers.forget()  # A pass that only some workers made was a look at the data.
        self._buffers.merge(plain=self._state.step is None and not self._state.only_in_steps)
        self._checks.buffers_merged()

    def _clear(self, stepped: str = "") -> None:
        """Forgets the gradients, weights and losses since the last update."""
        self._gradients.clear(stepped)
        self._gradients.holds_back = any(each.in_backward for each in self.optimizers)
        self._ledger.clear()
        self._put_off.forget()
        self._state.holding, self._unscaled, self._left_early, self._error = Holding.NOTHING, None, False, ""
        self._is_counted &= not stepped
        torch.clear_autocast_cache()  # An autocast block around the whole loop would keep its copies of old weights.


def _check_loss(loss: Any, call: str) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        given = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise ValueError(f"{call} needs the loss as a tensor of one element, and got {given}: take its mean")
