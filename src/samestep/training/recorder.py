"""Makes a row of each step from all workers' parts, for the record, the sinks and the progress bar.

The parts ride on the message that ends a step. On a GPU they come some steps late, so that nothing waits for it.
"""

import heapq
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from samestep.checkpoint import Checkpointer, Run
from samestep.kernels.norm import partial_squares
from samestep.parallel.sharding import Sharding
from samestep.record.keeping import Keeping
from samestep.record.rows import Row
from samestep.record.sinks import Sinks
from samestep.reporting import warn
from samestep.scalars import is_capturing
from samestep.tensors import is_dtensor
from samestep.torch_private import local_shard
from samestep.training import logbook
from samestep.training.ended_step import EndedStep, Part, Update
from samestep.training.machine import StepMachine
from samestep.training.optimizers import Prepared
from samestep.training.state import BegunStep
from samestep.version import __version__


class Notes(NamedTuple):
    """What a worker adds to the message at the end of a step."""

    parts: list[Part]
    written: int
    """From the main worker: the steps before this one are stored."""
    is_urgent: bool
    """Whether it has logged the value that decides `best/`."""


class Recorder:
    """Holds each step that has ended until every worker has sent its part of it."""

    def __init__(self, run: Run, machine: StepMachine, sharding: Sharding) -> None:
        self.sinks = Sinks()
        self.logged: dict[str, float] = {}
        """The latest value of each name."""
        self.on_row: Callable[[Row], None] = lambda row: None
        self._workers, self._settings, self._replicated = run.workers, run.settings, run.replicated
        self._machine, self._sharding = machine, sharding
        self._keeping: Keeping | None = None
        self._next = 0
        self.surroundings: dict[str, Any] = {}
        """The settings, software and hardware with which the record was begun or taken up."""
        self._is_described = True  # False until the first step after that has ended
        self._updates: list[Update] = []
        self._waiting: dict[int, EndedStep] = {}
        self._clock = 0.0
        self._disputed: set[str] = set()
        self._measured: tuple[object, list[int]] = None, []  # for which optimizers, and `_own_weights`

    def begin(self, step: int, seed: int, checkpointer: Checkpointer | None) -> None:
        """A loop starts at `step`. All workers call this together."""
        if step != self._next or (checkpointer is not None and self._keeping is None):
            self._waiting, self._next = {}, step
            if checkpointer is not None:
                self._keeping = Keeping(checkpointer, self._workers, step, self._unfinished)
                machine = _software_and_hardware(self._workers.device)
                self.surroundings = {"step": step, "seed": seed, **self._settings, **machine, "options": {}}
                self._is_described = False
        self.sinks.begin(None if checkpointer is None else checkpointer.directory)
        self._updates, self._clock = [], time.monotonic()

    def note_update(self, optimizers: Sequence[torch.optim.Optimizer], clip_norm: float | None) -> None:
        if (self._keeping is None and not self.sinks) or (result := self._machine.latest) is None or is_capturing():
            return
        everything = {each.driven.optimizer: each for each in self._machine.optimizers}
        prepared = [everything[each] for each in optimizers]
        options = {"clip_norm": str(clip_norm)}
        for each in prepared:
            options |= each.hyperparameters()
        if not self._is_described:
            self.surroundings["options"] = options | self.surroundings["options"]
        digest = zlib.crc32(" ".join(sorted(map("=".join, options.items()))).encode(errors="replace"))
        rates = {each.name: _rate(each) for each in prepared}
        self._updates.append(Update(result, rates, digest, len(prepared) == len(everything)))

    def add(self, step: BegunStep, epoch: int) -> None:
        """The body of a step has run."""
        began, self._clock = self._clock, time.monotonic()
        ended = EndedStep(step, epoch, self._updates, self._squares(), self._clock - began)
        self._waiting[step.index], self._updates, self._next = ended, [], step.index + 1
        if self._keeping is not None and not self._is_described:
            self._keeping.writer.describe_start(self.surroundings)
            self._is_described = True

    def notes(self, is_urgent: bool = False) -> Notes:
        parts = [each.own_part() for each in takewhile(lambda each: each.reading.is_ready(), self._unsent())]
        return Notes(parts, 0 if self._keeping is None else self._keeping.writer.written, is_urgent)

    def take(self, everyone: Sequence[Notes]) -> dict[str, float]:
        """Makes the rows for which all parts are there. Returns what the latest of them has logged."""
        for rank, notes in enumerate(everyone):
            for part in notes.parts:
                if part.step in self._waiting:
                    self._waiting[part.step].parts[rank] = part
        logged: dict[str, float] = {}
        for ended in [each for each in self._waiting.values() if len(each.parts) == len(everyone)]:
            logged = self._finish(ended)
        if self._keeping is not None:
            self._keeping.writer.note_written(everyone[0].written)
            if self._workers.is_main:
                self._keeping.write_if_due()
        return logged

    def catch_up(self) -> dict[str, float]:
        """As `take`, for all steps so far, if any is waiting. All workers call this together."""
        if not self._waiting:
            return {}
        for each in self._unsent():
            each.reading.wait()
        return self.take(self._workers.exchange("the run's record", self.notes()))

    def write(self) -> None:
        """Just before a checkpoint is committed."""
        if self._keeping is not None:
            self._keeping.write_for_checkpoint()

    def end(self) -> None:
        """A loop is over, however it ended. This sends no message."""
        if self._workers.world_size == 1:
            self.catch_up()
        if self._workers.is_main:
            if self._keeping is not None:
                self._keeping.write_at_end()
            self.sinks.flush()

    def _unsent(self) -> list[EndedStep]:
        return [each for each in self._waiting.values() if self._workers.rank not in each.parts]

    def _finish(self, ended: EndedStep) -> dict[str, float]:
        parts = [ended.parts[rank] for rank in range(len(ended.parts))]
        logged, disputed = logbook.merged([part.logged for part in parts])
        self.logged |= logged
        if self._keeping is not None or self.sinks:
            row = ended.row(parts, logged)
            if self._keeping is not None:
                self._keeping.writer.add(row)
            if self._workers.is_main:
                self.on_row(row)
                self.sinks.send(row)
        del self._waiting[ended.index]
        for name in [name for name in disputed if name not in self._disputed and self._workers.is_main]:
            self._disputed.add(name)
            warn(
                f"the workers logged different values for {name!r}, and the first worker's is kept: for their mean, "
                "pass weight= to engine.log; for that worker's own, log it under `if engine.is_main`"
            )
        return logged

    def _unfinished(self) -> Iterator[Row]:
        for ended in list(self._waiting.values()):
            if ended.reading.is_ready():
                yield ended.row([], logbook.plain_values(ended.own_part().logged))

    def _squares(self) -> torch.Tensor | None:
        """Of this worker's share of the weights that train. Their norm shows any update that went wrong."""
        workers, parameters = self._workers, self._sharding.parameters
        if self._keeping is None or not (self._replicated or workers.is_main):
            return None
        masks = [(each.mask, len(each.indices)) for each in self._machine.optimizers]
        if self._measured[0] != masks:
            self._measured = masks, self._own_weights()
        weights = (parameters[index] for index in self._measured[1] if parameters[index].requires_grad)
        return partial_squares([local_shard(each) if is_dtensor(each) else each for each in weights])

    def _own_weights(self) -> list[int]:
        """The first replica measures the shards. Each whole weight goes to the worker that has the least so far."""
        plan, rank = self._sharding.plan, self._workers.rank
        loads, own = [(0, each) for each in range(self._workers.world_size if self._replicated else 1)], []
        for index in sorted({index for each in self._machine.optimizers for index in each.indices}):
            if is_dtensor(self._sharding.parameters[index]):
                own += [index] if rank < plan.axes.shard else []
            else:
                load, taker = loads[0]
                heapq.heapreplace(loads, (load + plan.entries[index].elements, taker))
                own += [index] if taker == rank else []
        return own


def _rate(prepared: Prepared) -> Any:
    groups = prepared.driven.optimizer.param_groups
    rate: Any = groups[0].get("lr") if groups else None
    if isinstance(rate, torch.Tensor) and not rate.is_cpu:
        return rate.detach().reshape(()).clone()  # A scheduler changes it in place.
    return float(rate) if hasattr(rate, "__float__") else None


def _software_and_hardware(device: torch.device) -> dict[str, str]:
    is_cuda = device.type == "cuda"
    processor = torch.cuda.get_device_name(device) if is_cuda else torch.backends.cpu.get_cpu_capability()
    return {"samestep": __version__, "torch": torch.__version__, "processor": processor}
