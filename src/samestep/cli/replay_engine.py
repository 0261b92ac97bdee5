"""The engine that `samestep replay` gives a script: it resumes from before one step, and writes nothing to the run."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO

from torch import Tensor, nn

import samestep
from samestep.checkpoint import Checkpointer, store
from samestep.checkpoint.format import Reader
from samestep.checkpoint.restore import open_checked
from samestep.checkpoint.storage import Location, StrPath, location
from samestep.cli.replay_report import MicroBatches, Verdicts
from samestep.cli.scripts import (
    TOLERANCE_FP32,
    TOLERANCE_NARROW,
    EnoughSteps,
    ScriptError,
    rounds_coarsely,
    run_with,
    set_threads,
)
from samestep.record.files import Record


@dataclass
class Job:
    command: list[str]
    step: int
    scratch: Path
    seed: int | None
    """For a script that leaves its seed to chance."""

    @property
    def log(self) -> Path:
        return self.scratch / "log"


@dataclass
class Outcome:
    matches: bool | None = None
    problem: str = "the script never calls engine.checkpoint, so it has no stored run"
    """Why there is no verdict."""
    needs_seed: int | None = None
    """The stored run's, if the script must be started again with it."""


def replay(job: Job) -> Outcome:
    outcome = Outcome()
    with open(os.dup(1), "w", buffering=1, errors="backslashreplace") as output:
        run_with(_replaying_engine(job, outcome, output), job.command, job.log)
    return outcome


def _replaying_engine(job: Job, outcome: Outcome, output: TextIO) -> type:
    engine_class: Any = samestep.Engine
    origin: list[Location] = []  # the checkpoint to start from, if there is one

    class ReadOnly(Checkpointer):
        """Its own directory is a scratch one."""

        def _newest_whole(self) -> tuple[Reader | None, dict[Location, str]]:
            return open_checked(self._workers, origin[0]) if origin else None, {}

        def save(self, steps_done: int) -> None:
            pass

    def give_up(problem: str) -> NoReturn:
        outcome.problem = problem
        raise EnoughSteps

    class Engine(engine_class):
        _checkpointer_type = ReadOnly

        def __init__(self, *, seed: int | None = None, **options: Any) -> None:
            super().__init__(seed=job.seed if seed is None else seed, **{**options, "replicas": 1})
            self.__draws_seed = seed is None and job.seed is None
            self.__verdicts: Verdicts | None = None
            self.__micro_batches = MicroBatches(self._machine, self._loss_scale)

        def prepare_optimizer(self, optimizer: Any, **options: Any) -> Any:
            # It would put the backward pass off until the update, where no micro-batch is at hand.
            return super().prepare_optimizer(optimizer, **{**options, "in_backward": False})

        def checkpoint(self, directory: StrPath, **options: Any) -> Any:
            try:
                record = Record(location(directory, options.get("storage_options"))).require()
            except (OSError, ValueError) as error:
                give_up(str(error))
            if job.step not in record.steps:
                give_up(f"{record.run} has steps {record.steps[0]} to {record.steps[-1]}, and no step {job.step}")
            settings, first = record.settings_at(job.step), store.newest(record.run, before=job.step + 1)
            if self.__draws_seed and isinstance(settings.get("seed"), int):
                outcome.needs_seed = settings["seed"]
                raise EnoughSteps
            if isinstance(settings.get("threads"), int):
                set_threads(settings["threads"])
                self._run.settings["threads"] = settings["threads"]
            origin.extend([] if first is None else [record.run / store.step_name(first)])
            start = "its start, since it keeps no checkpoint before that" if first is None else origin[0].name
            print(f"Replaying {record.run} up to step {job.step}, from {start}", file=output)
            outcome.problem = f"the script ended before step {job.step}: give it the arguments that the run had"
            self.__verdicts = Verdicts(record, first or 0, self.__tolerance(), output)
            self._loop.recorder.on_row = self.__verdicts.add
            unwanted = {"every": None, "best": None, "storage_options": None}
            return super().checkpoint(job.scratch / "run", **options | unwanted)

        def steps(self, *arguments: Any, **options: Any) -> Iterator[Any]:
            for step in super().steps(*arguments, **{**options, "progress": False}):
                self.__conclude_if_past()
                if step.index == job.step and self.__verdicts is not None:
                    self.__micro_batches.watch(self._strategy.sharding.parameters)
                yield step
            self.__conclude_if_past()

        def backward(self, loss: Tensor, *, weight: Any = None, reduction: str = "mean") -> None:
            with self.__micro_batches.backward(loss, weight, reduction):
                super().backward(loss, weight=weight, reduction=reduction)

        def step(self, *optimizers: Any, **options: Any) -> Any:
            result = super().step(*optimizers, **options)
            self.__micro_batches.note_update(result.weight)
            return result

        def discard(self) -> None:
            super().discard()
            self.__micro_batches.discard()

        def save(self, path: StrPath, **options: Any) -> None:
            pass

        def export(self, model: nn.Module, directory: StrPath, **options: Any) -> None:
            pass

        def track(self, sink: Any) -> None:
            pass

        def __tolerance(self) -> float | None:
            if self._bitwise:
                return None
            is_coarse = rounds_coarsely(self._precision.name, self._run.optimizers.values())
            return TOLERANCE_NARROW if is_coarse else TOLERANCE_FP32

        def __conclude_if_past(self) -> None:
            if self.__verdicts is not None and self._loop.steps_done > job.step:
                self._loop.recorder.catch_up()
                print(f"\n{self.__micro_batches.table(job.step)}", file=output)
                try:
                    outcome.matches = self.__verdicts.conclude(self._loop.recorder.surroundings)
                except ScriptError as error:
                    give_up(str(error))
                raise EnoughSteps

    return Engine
