"""The loop over steps: counts them, seeds them, and does between them what all workers must do together."""

import warnings
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

from samestep.checkpoint import Checkpointer
from samestep.data.loader import Loader
from samestep.data.seeds import Generators
from samestep.data.share import Place, Share
from samestep.training.profile import Stopwatch
from samestep.training.progress import Progress
from samestep.training.step import Step
from samestep.training.update import Updater


class Loop:
    """As a part of a checkpoint, it holds the number of steps done and the seed."""

    per_worker = False

    def __init__(self, updater: Updater, generators: Generators, stopwatch: Stopwatch, seed_was_given: bool) -> None:
        self.steps_done = 0
        self.running = False
        self.loaders: list[Loader] = []
        self.checkpointer: Checkpointer | None = None
        self._updater, self._generators, self._stopwatch = updater, generators, stopwatch
        self._workers = updater.strategy.workers
        self._seed_was_given = seed_was_given
        self._unlimited_calls: Counter[Loader] = Counter()
        self._has_stepped = False
        self._uncounted: tuple[Loader, Place] | None = None

    def steps(self, loader: Loader, epochs: int | None, max_steps: int | None, progress: bool) -> Iterator[Step]:
        if self.running:
            raise RuntimeError(
                "another engine.steps loop is under way: finish it first, or iterate this loader plainly"
            )
        if epochs is None and max_steps is None:
            self._unlimited_calls[loader] += 1
            epochs = self._unlimited_calls[loader]
            if epochs == 2 and self.steps_done and not self._has_stepped:
                warnings.warn(
                    "the resume skips finished epochs, but the code between their steps loops has just run again: "
                    "write one loop with epochs=, and do an epoch's work under `if step.ends_epoch`",
                    stacklevel=2,
                )
        with ExitStack() as stack:
            self.running = True
            stack.callback(self._leave)
            if self.checkpointer is not None:
                stack.enter_context(self.checkpointer.running())
            bar = None
            if progress and self._workers.is_main:
                bar = stack.enter_context(
                    closing(Progress(self.steps_done, self._last_step(loader, epochs, max_steps)))
                )
            first, signal = self.steps_done, 0
            for share, place in stack.enter_context(closing(self._shares(loader, epochs, max_steps))):
                step = self._begin(loader, share, place)
                yield step
                stopping, signal = self._end(step)
                if bar is not None:
                    bar.update(self.steps_done, share.samples, self._updater.latest, self._updater.skips.total)
                if stopping or signal:
                    break
            if self.steps_done == first and self._has_stepped:
                warnings.warn(
                    f"this loop has no steps left to run after {first}: epochs and max_steps count from the start of "
                    "the run, not from this call",
                    stacklevel=2,
                )
            if self.checkpointer is not None and self.steps_done > first:
                self.checkpointer.save(self.steps_done)
            self._generators.move_to("after", self.steps_done)
            if signal:
                raise SystemExit(128 + signal)

    def count_step(self) -> None:
        """Counts the current step as done. From its first update on, a checkpoint must not bring its batch back."""
        if self._uncounted is not None:
            loader, place = self._uncounted
            loader.place, self._uncounted = place, None
            self.steps_done += 1
            self._has_stepped = True

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.steps_done, "seed": self._generators.seed}

    def check_state(self, state: dict[str, Any]) -> None:
        if self._seed_was_given and state["seed"] != self._generators.seed:
            warnings.warn(
                f"the script has seed={self._generators.seed}, but the stored run's seed={state['seed']} is in force: "
                "to use the new one, start a run in another directory",
                stacklevel=2,
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done, self._generators.seed = state["step"], state["seed"]
        self._has_stepped = False

    def _shares(
        self, loader: Loader, epochs: int | None, max_steps: int | None
    ) -> Generator[tuple[Share, Place], None, None]:
        def goes_on() -> bool:
            epochs_done = loader.place.epoch + loader.place.ended
            return (epochs is None or epochs_done < epochs) and (max_steps is None or self.steps_done < max_steps)

        while goes_on():
            with self._stopwatch.span("data wait"):
                shares = loader.training_epoch()
            while goes_on():
                with self._stopwatch.span("data wait"):
                    item = next(shares, None)
                if item is None:
                    # Not marked yet if the epoch has turned out shorter than the stored run's.
                    loader.place = loader.place._replace(ended=True)
                    break
                yield item

    def _begin(self, loader: Loader, share: Share, place: Place) -> Step:
        focus = self._updater.focus
        focus.step, focus.plain = share, None
        self._uncounted = loader, place
        self._generators.move_to("step", self.steps_done)
        return Step(self.steps_done, share, place, loader, self._updater, self._generators)

    def _end(self, step: Step) -> tuple[bool, int]:
        """Whether any worker asked to stop, and the signal that any has received."""
        focus, buffers = self._updater.focus, self._updater.strategy.buffers
        focus.step = focus.micro_batch = None
        self.count_step()
        with self._stopwatch.span("communication"):
            own = [step._stopping, self.checkpointer.signal if self.checkpointer else 0, self._updater.pending]
            # A worker that has evaluated alone is an epoch ahead of the others in that loader.
            own += [loader.plain_epochs for loader in self.loaders]
            rows = self._workers.exchange("the end of a step", own)
            stopping, signal, pending, *plain_epochs = (int(max(column)) for column in zip(*rows, strict=True))
            for loader, count in zip(self.loaders, plain_epochs, strict=True):
                loader.plain_epochs = count
            if pending:
                raise RuntimeError(
                    f"step {step.index} called engine.backward but not engine.step: call it after the micro-batch "
                    "loop. To accumulate gradients, raise the loader's batch_size and keep micro_batch_size"
                )
            if buffers.unmerged:
                buffers.merge()
        self._updater.strategy.sums.end_step()
        self._updater.strategy.settle()
        if self.checkpointer is not None:
            with self._stopwatch.span("checkpoint"):
                self.checkpointer.after_step(self.steps_done)
        return bool(stopping), signal

    def _leave(self) -> None:
        focus = self._updater.focus
        focus.step = focus.micro_batch = None
        self.running, self._uncounted = False, None
        self._updater.strategy.buffers.forget()
        with suppress(RuntimeError):  # A reduction in flight fails if it is another worker's error that ends the loop.
            self._updater.drop()

    def _last_step(self, loader: Loader, epochs: int | None, max_steps: int | None) -> int | None:
        limits = [] if max_steps is None else [max_steps]
        with suppress(TypeError, NotImplementedError):
            if epochs is not None:
                limits.append(self.steps_done + (epochs - loader.place.epoch) * len(loader) - loader.place.batches)
        return min(limits, default=None)
