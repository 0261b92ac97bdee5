"""The loop over steps: counts them, and does between them what all workers must do together."""

import atexit
import math
import signal
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from torch.optim import Optimizer

from samestep.checkpoint import Checkpointer, Run
from samestep.checkpoint.last_save import Likeness
from samestep.checkpoint.signals import exception_for
from samestep.data.held import NoData
from samestep.data.loader import Loader
from samestep.data.share import Place, Share
from samestep.data.zipped import Zipped
from samestep.parallel.strategy import Strategy
from samestep.reporting import defer, warn
from samestep.training.machine import Members, StepMachine
from samestep.training.progress import Progress
from samestep.training.recorder import Notes, Recorder
from samestep.training.state import BegunStep
from samestep.training.step import Batch, Requests, Step
from samestep.training.steps import Steps

Source = Loader | Zipped | NoData


class Limits(NamedTuple):
    """The arguments of one `engine.steps` call."""

    epochs: int | None
    max_steps: int | None

    def exceed(self, other: "Limits") -> bool:
        """Whether these let a run go further. Leaving both out asks for an epoch, and raises nothing."""
        if self == (None, None) or other == (None, None):
            return self != (None, None)
        pairs = ((math.inf if limit is None else limit for limit in pair) for pair in zip(self, other, strict=True))
        return any(mine > theirs for mine, theirs in pairs)


class News(NamedTuple):
    """What each worker adds to the message at the end of a step."""

    stop: bool
    final: bool
    save: bool
    signal: int
    extra: Likeness | None  # for a last save
    plain_epochs: list[int]  # A worker that has evaluated alone is an epoch ahead of the others in that loader.
    notes: Notes  # for the record


class Loop:
    """Where the run stands. As a part of a checkpoint, it holds the steps done, the seed and whether it is over."""

    per_worker = False

    def __init__(
        self, run: Run, machine: StepMachine, members: Members, strategy: Strategy, seed_was_given: bool
    ) -> None:
        self.steps_done = 0
        self.loaders: list[Loader] = []
        self.checkpointer: Checkpointer | None = None
        self.machine, self.reshard, self.workers = machine, strategy.reshard, run.workers
        self.recorder = Recorder(run, machine, strategy.sharding)
        self.generators, self.checks, self.stopwatch = members.generators, members.checks, members.stopwatch
        self._run = weakref.ref(run)  # which holds this loop as one of its parts
        self.final: Limits | None = None
        """Those of the loop that `stop(final=True)` ended."""
        self.has_stepped = False
        self._seed_was_given = seed_was_given
        self._unlimited_calls: Counter[str] = Counter()
        self._current: Callable[[], LoopCall | None] = lambda: None
        self._trains_outside = False
        self._draws: list[Any] | None = None

    def steps(self, loader: Source, limits: Limits, progress: bool) -> Steps:
        run = self._run()
        assert run is not None
        return Steps(LoopCall(self, run, loader, limits, progress))

    def is_running(self) -> bool:
        """Whether the script is inside a `steps` loop. One that it has left, but still holds, is closed now."""
        if (call := self._current()) is not None and call.is_paused:
            call.close()
        return call is not None and call.is_open

    def enter(self, call: "LoopCall", loader: Source, limits: Limits) -> Limits:
        """Makes `call` the running one, and returns the limits that it is to go by."""
        if self.is_running():
            raise RuntimeError(
                "another engine.steps loop is under way: finish it first, or iterate this loader plainly"
            )
        self._current = weakref.ref(call)
        if self.final is not None and not limits.exceed(self.final):
            return Limits(None, 0)
        if limits != (None, None) or isinstance(loader, NoData):
            return limits
        self._unlimited_calls[loader.name] += 1
        if self._unlimited_calls[loader.name] == 2 and self.steps_done and not self.has_stepped:
            warn(
                "the resume skips finished epochs, but the code between their steps loops has just run again: "
                "write one loop with epochs=, and do an epoch's work under `if step.ends_epoch`"
            )
        return Limits(self._unlimited_calls[loader.name], None)

    def after_update(self, optimizers: Sequence[Optimizer], clip_norm: float | None) -> None:
        if self.machine.in_step and (call := self._current()) is not None:
            call.count_step()
            self.recorder.note_update(optimizers, clip_norm)
            return
        self._trains_outside = True
        if self.checks.is_due:
            self.machine.compare_workers()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """For `engine.save`. A loop that `steps` does not seed needs the generators as they are."""
        self.machine.compare_workers()
        if self._trains_outside and not self.machine.in_step:
            everyone = self.workers.exchange("engine.save", self.generators.state())
            self._draws = everyone[:1] if all(each == everyone[0] for each in everyone) else everyone
        try:
            yield
        finally:
            self._draws = None

    def state_dict(self) -> dict[str, Any]:
        final = None if self.final is None else list(self.final)
        return {"step": self.steps_done, "seed": self.generators.seed, "final": final, "generators": self._draws}

    def check_state(self, state: dict[str, Any]) -> None:
        if self._seed_was_given and state["seed"] != self.generators.seed:
            warn(
                f"the script has seed={self.generators.seed}, but the stored run's seed={state['seed']} is in force: "
                "to use the new one, start a run in another directory"
            )
        if len(draws := state.get("generators") or [None]) not in (1, self.workers.world_size):
            warn(
                f"each of the stored run's {len(draws)} workers drew its own random numbers, so on another number of "
                "workers the draws will differ: take batches from a prepared loader and engine.steps"
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done, self.generators.seed = state["step"], state["seed"]
        self.final = None if state.get("final") is None else Limits(*state["final"])
        self.has_stepped = False
        draws, workers = state.get("generators") or [], self.workers
        if len(draws) in (1, workers.world_size):
            self.generators.restore(draws[workers.rank % len(draws)])
        self._trains_outside |= bool(draws)


class LoopCall:
    """One call of `engine.steps`: not begun, open (and perhaps paused), or closed."""

    def __init__(self, loop: Loop, run: Run, loader: Source, limits: Limits, progress: bool) -> None:
        self.is_open = self.is_paused = False
        self._loop, self._loader, self._asked, self._shows_progress = loop, loader, limits, progress
        self._machine, self._workers, self._checkpointer = loop.machine, loop.workers, loop.checkpointer
        self._run = run
        self._shares: Generator[tuple[Share, Place], None, None] | None = None
        self._under_way: tuple[Requests, BegunStep] | None = None
        self._uncounted: Place | None = None
        self._unrecorded: tuple[BegunStep, int] | None = None  # a step that is counted, and its epoch
        self._bar: Progress | None = None
        self._first = 0
        self._compared = False  # whether the workers were compared after the latest step
        self._at_exit = partial(_close_at_exit, weakref.ref(self))

    def advance(self) -> Step:
        if self._shares is not None and not self.is_open:
            raise StopIteration
        if self._shares is None:
            limits = self._loop.enter(self, self._loader, self._asked)
            self._shares, self.is_open = _shares(self._loop, self._loader, limits), True
        try:
            self._open(limits) if self._under_way is None else self._go_on()
            stopping, number = self._end_step() if self._under_way is not None else (False, 0)
            if not (stopping or number) and (item := next(self._shares, None)) is not None:
                return self._begin_step(*item)
            number = self._finish(is_cut_short=bool(number)) or number
        except BaseException:
            self._shut()
            raise
        if number:
            raise exception_for(number)
        raise StopIteration

    def count_step(self) -> None:
        """Counts the current step as done. From its first update on, a checkpoint must not bring its batch back."""
        if self._uncounted is not None and self._under_way is not None:
            self._unrecorded = self._under_way[1], self._uncounted.epoch
            self._loader.place, self._uncounted = self._uncounted, None
            self._loop.steps_done += 1
            self._loop.has_stepped = True

    def pause(self) -> None:
        if not self.is_open or self.is_paused:
            return
        self.is_paused = True
        self._run.changes.leave_loop()
        if self._checkpointer is not None:
            try:
                if not self._checkpointer.last_save.has_lost_worker:  # The write could only fail, for that reason.
                    self._checkpointer.wait()
            finally:
                if number := self._checkpointer.stop_listening():
                    signal.raise_signal(number)  # The script left before the request could be met, so it gets it back.

    def close(self) -> None:
        try:
            self.pause()
        finally:
            self._shut()

    def _open(self, limits: Limits) -> None:
        loop, self._first, self._checkpointer = self._loop, self._loop.steps_done, self._loop.checkpointer
        atexit.register(self._at_exit)
        if self._checkpointer is not None:
            self._checkpointer.claim()
            self._checkpointer.listen()
        loop.recorder.begin(loop.steps_done, loop.generators.seed, self._checkpointer)
        self._run.changes.enter_loop()
        if self._shows_progress and self._workers.is_main:
            self._bar = Progress(loop.steps_done, partial(self._last_step, limits), loop.recorder.logged)

    def _go_on(self) -> None:
        if self.is_paused:
            self.is_paused = False
            self._run.changes.enter_loop()
            if self._checkpointer is not None:
                self._checkpointer.listen()

    def _begin_step(self, share: Share, place: Place) -> Step:
        begun, loader = self._machine.begin(self._loop.steps_done, share), self._loader
        self._under_way, self._uncounted = (Requests(can_save=self._checkpointer is not None), begun), place
        own = None if isinstance(loader, NoData) else Batch(begun, share, loader.on_device, self._machine)
        return Step(begun, place, own, self._machine, self._under_way[0])

    def _end_step(self) -> tuple[bool, int]:
        """Whether any worker asked to stop, and the signal that any has received."""
        assert self._under_way is not None
        loop, checkpointer, (requests, begun) = self._loop, self._checkpointer, self._under_way
        self.count_step()
        plain_epochs = [loader.plain_epochs for loader in loop.loaders]
        best = checkpointer.best if checkpointer is not None else None
        self._record_step()
        notes = loop.recorder.notes(is_urgent=best is not None and begun.logbook.has(best.name))
        own = News(requests.stop, requests.final, requests.save, 0, None, plain_epochs, notes)
        if checkpointer is not None:
            extra, save = checkpointer.last_save.step_ends(), requests.save or checkpointer.is_due(loop.steps_done)
            own = own._replace(save=save, signal=checkpointer.signal, extra=extra)
        everyone = self._machine.end(own)
        for number, loader in enumerate(loop.loaders):
            loader.plain_epochs = max(each.plain_epochs[number] for each in everyone)
        if any(each.final for each in everyone):
            loop.final = self._asked
        loop.reshard()
        saves = any(each.save for each in everyone)
        self._compared = False
        self._take_notes([each.notes for each in everyone], saves)
        if checkpointer is not None:
            checkpointer.last_save.step_has_ended(loop.steps_done, [each.extra for each in everyone])
        if loop.checks.is_due or saves:
            self._compare_workers()
        if checkpointer is not None:
            with loop.stopwatch.span("checkpoint"):
                checkpointer.after_step(loop.steps_done, saves)
        if self._bar is not None:
            self._bar.update(loop.steps_done, begun.samples, self._machine.latest, self._machine.skips.total)
        return any(each.stop for each in everyone), max(each.signal for each in everyone)

    def _compare_workers(self) -> None:
        """At most once after each step."""
        if not self._compared:
            with self._loop.stopwatch.span("communication"):
                self._machine.compare_workers()
            self._compared = True

    def _record_step(self) -> None:
        if (step := self._unrecorded) is not None:
            self._unrecorded = None
            self._loop.recorder.add(*step)

    def _take_notes(self, everyone: list[Notes], saves: bool) -> None:
        """Completes the record, if a checkpoint is to follow, and keeps this step if it is the best."""
        loop, checkpointer, is_urgent = self._loop, self._checkpointer, any(each.is_urgent for each in everyone)
        logged = loop.recorder.take(everyone)
        if saves or is_urgent:
            logged = loop.recorder.catch_up() or logged
        if is_urgent and checkpointer and checkpointer.best and checkpointer.best.is_beaten_by(logged):
            self._compare_workers()
            with loop.stopwatch.span("checkpoint"):
                checkpointer.best.save(self._run, checkpointer.directory, logged[checkpointer.best.name])

    def _finish(self, is_cut_short: bool) -> int:
        """The loop's ordinary end. Returns a signal that came during the last save."""
        loop, checkpointer, late = self._loop, self._checkpointer, 0
        if loop.steps_done > self._first:
            self._compare_workers()
        if loop.steps_done == self._first and loop.has_stepped and loop.final is None:
            warn(
                f"this loop has no steps left to run after {self._first}: epochs and max_steps count from the start of "
                "the run, not from this call"
            )
        loop.recorder.catch_up()
        if checkpointer is not None:
            if loop.steps_done > self._first:
                checkpointer.save(loop.steps_done)
            checkpointer.wait()
            if checkpointer.best and self._workers.is_main and loop.steps_done > self._first and not is_cut_short:
                checkpointer.best.warn_if_never_logged()
            late = max(self._workers.exchange("the end of engine.steps", checkpointer.stop_listening()))
        loop.generators.move_to("after", loop.steps_done)
        self._shut()
        return late

    def _shut(self) -> None:
        """Lets go of everything. It sends no message, and does not raise."""
        if not self.is_open:
            return
        self.is_open, self.is_paused, self._uncounted = False, False, None
        atexit.unregister(self._at_exit)
        self._machine.abandon()
        self._run.changes.leave_loop()
        with suppress(Exception):  # Whatever has ended the loop may have broken the device too.
            self._record_step()
            self._loop.recorder.end()
        if self._checkpointer is not None:
            self._checkpointer.give_up()
        for each in (self._shares, self._bar):
            if each is not None:
                each.close()
        self._bar = None  # which refers back to this call

    def _last_step(self, limits: Limits) -> int | None:
        ends = [] if limits.max_steps is None else [limits.max_steps]
        with suppress(TypeError, NotImplementedError):
            if limits.epochs is not None and not isinstance(self._loader, NoData):
                ends.append(self._loop.steps_done + self._loader.steps_left(limits.epochs))
        return min(ends, default=None)


def _shares(loop: Loop, loader: Source, limits: Limits) -> Generator[tuple[Share, Place], None, None]:
    """The loader's shares, epoch after epoch, until a limit is reached."""

    def goes_on() -> bool:
        done = loader.place.epoch + loader.place.ended, loop.steps_done
        return all(limit is None or count < limit for count, limit in zip(done, limits, strict=True))

    while goes_on():
        with loop.stopwatch.span("data wait"):
            shares = loader.training_epoch()
        while goes_on():
            with loop.stopwatch.span("data wait"):
                item = next(shares, None)
            if item is None:
                # Not marked yet if the epoch has turned out shorter than the stored run's.
                loader.place = loader.place._replace(ended=True)
                break
            yield item


def _close_at_exit(reference: "weakref.ref[LoopCall]") -> None:
    if (call := reference()) is not None:
        try:
            call.close()
        except Exception as error:
            defer(error)
