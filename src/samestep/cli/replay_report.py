"""What `samestep replay` prints: a verdict on each step, and the micro-batches of the last."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

import torch
from torch import Tensor

from samestep.cli.scripts import ScriptError
from samestep.data.share import MicroBatch
from samestep.kernels.norm import sum_of_squares
from samestep.parallel.gradients import can_train
from samestep.precision import LossScale
from samestep.record import compare
from samestep.record.files import Record
from samestep.record.rows import Row
from samestep.reporting import listing, printable
from samestep.tensors import trainable
from samestep.training.machine import StepMachine

_SURROUNDINGS = ("precision", "bitwise", "seed", "device", "processor", "torch", "samestep")


class Verdicts:
    """Compares each replayed step with the record. A run without `bitwise` gets a `tolerance`."""

    def __init__(self, record: Record, first: int, tolerance: float | None, output: TextIO) -> None:
        self._record, self._tolerance, self._output = record, tolerance, output
        self._rows = record.rows(first)
        self._stored: Row = {"step": -1}
        self._mismatch: tuple[Row, Row, dict[str, str]] | None = None  # the first
        self._missing: list[int] = []
        self._is_exact = True

    def add(self, row: Row) -> None:
        while self._stored["step"] < row["step"]:
            self._stored = next(self._rows, {"step": math.inf})
        print(f"step {row['step']}: {self._verdict(self._stored, row)}", file=self._output)

    def conclude(self, surroundings: dict[str, Any]) -> bool:
        if self._mismatch is None and self._missing:
            raise ScriptError(
                f"the record lacks step {listing(self._missing)}, so the replay could not be checked there: a record "
                "has a gap where its files were deleted, or where a release that kept none ran"
            )
        if self._mismatch is None:
            how = "to the bit" if self._is_exact else f"within the {self._tolerance:g} allowed without bitwise=True"
            print(f"\nEvery step matches the record, {how}.", file=self._output)
            return True
        stored, row, causes = self._mismatch
        lines = [f"Step {row['step']} is the first that does not match the record: {' and '.join(causes)}."]
        now = {key: surroundings[key] for key in _SURROUNDINGS}
        changes = compare.changed_settings(self._record.settings_at(row["step"]), now)
        if compare.differ(stored.get("micro_batches"), row["micro_batches"]):
            changes.append("the batch was cut otherwise: give the loader the run's micro_batch_size, which it needs")
        if compare.ARITHMETIC in causes and not changes:
            lines.append(
                "It had the same batch and hyperparameters. If the script and its packages are the same too, a worker "
                "computed that step wrongly: suspect its hardware. `samestep verify` tells if the script is to blame."
            )
        print("\n" + "\n".join(map(printable, [*lines, *(f"  {each}" for each in changes)])), file=self._output)
        return False

    def _verdict(self, stored: Row, row: Row) -> str:
        if stored["step"] != row["step"]:
            self._missing.append(row["step"])
            return "is not in the record"
        if not (causes := compare.differences(stored, row)):
            return "matches"
        distance = compare.distance(stored, row)
        if self._tolerance is not None and causes.keys() == {compare.ARITHMETIC} and distance <= self._tolerance:
            self._is_exact = False
            return f"matches within {distance:.0e}"
        if self._mismatch is not None:
            return "differs"
        self._mismatch = stored, row, causes
        return f"DIFFERS (the record against the replay): {printable('; '.join(causes.values()))}"


@dataclass
class _Line:
    """One backward pass."""

    batch: MicroBatch
    scale: float
    """How many times its part of the step's gradient the gradients of its pass are."""
    loss: float | None = None
    weight: float | None = None  # of a mean
    squares: float = 0.0
    update: int | None = None

    @property
    def norm(self) -> float:
        return self.squares**0.5 / self.scale if self.scale else 0.0


class MicroBatches:
    """From `watch` on, measures each micro-batch's gradient as autograd delivers it."""

    def __init__(self, machine: StepMachine, loss_scale: LossScale) -> None:
        self._machine, self._loss_scale = machine, loss_scale
        self._lines: list[_Line] = []
        self._current: _Line | None = None
        self._is_watching, self._updates = False, 0

    def watch(self, parameters: Iterable[Tensor]) -> None:
        self._is_watching = True
        for parameter in filter(can_train, parameters):
            with trainable(parameter):
                parameter.register_hook(self._note_gradient)

    @contextmanager
    def backward(self, loss: Any, weight: Any, reduction: str) -> Iterator[None]:
        batch = self._machine.batch
        if not (self._is_watching and batch and isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1):
            yield
            return
        line = self._current = _Line(batch, 0.0, loss.item())
        line.weight = None if reduction == "sum" else float(batch.size if weight is None else weight)
        self._lines.append(line)
        loss.register_hook(lambda gradient: setattr(line, "scale", float(gradient)))
        try:
            yield
        finally:
            self._current = None

    def note_update(self, total_weight: float) -> None:
        for line in (each for each in self._lines if each.update is None):
            line.update = self._updates
            if line.weight is not None:
                line.scale *= total_weight / line.weight if line.weight else 0.0
        self._updates += self._is_watching

    def discard(self) -> None:
        self._lines = [line for line in self._lines if line.update is not None]

    def table(self, step: int) -> str:
        if not self._lines:
            return f"Step {step} made no backward pass."
        rows = [("update", "micro-batch", "loss", "gradient norm", "samples")]
        for line in sorted(self._lines, key=lambda line: -math.inf if math.isnan(line.norm) else -line.norm):
            loss = "-" if line.loss is None else f"{line.loss:.6g}"
            rows.append((str(line.update), str(line.batch.place), loss, f"{line.norm:.6g}", _samples(line.batch)))
        shown = slice(0 if self._updates > 1 else 1, -1)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)][shown]
        lines = ("  ".join([*map(str.rjust, row[shown], widths), row[-1]]) for row in rows)
        return "\n".join([f"The micro-batches of step {step}, with the largest part of the gradient first:", *lines])

    def _note_gradient(self, gradient: Tensor | None) -> None:
        line = self._current
        if line is None and self._machine.is_replaying and (batch := self._machine.batch) is not None:
            # backward_global carries its one loss through each micro-batch.
            if not self._lines or self._lines[-1].batch is not batch or self._lines[-1].update is not None:
                self._lines.append(_Line(batch, float(self._loss_scale.value)))
            line = self._lines[-1]
        if line is not None and gradient is not None:
            with torch.no_grad():
                line.squares += float(sum_of_squares([gradient]))


def _samples(batch: MicroBatch) -> str:
    """Their indices in each loader's dataset, or else their rows in the global batch."""
    share, start = batch.share, sum(batch.share.sizes[: batch.place])
    rows = f"rows {start} to {start + batch.size - 1} of the batch"
    each_loader = share.trace.indices[batch.place] if batch.place < len(share.trace.indices) else ()
    if not any(each_loader):
        return rows
    return printable(" | ".join(" ".join(map(str, indices)) or "a stream" for indices in each_loader))
