"""What one worker knows of a step that has ended, and the row of the record that all workers' parts make."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from samestep.kernels import bands
from samestep.record.rows import Row
from samestep.training import logbook
from samestep.training.checks import digest
from samestep.training.reading import Reading
from samestep.training.result import StepResult
from samestep.training.state import BegunStep


class Update(NamedTuple):
    """One `engine.step`."""

    result: StepResult
    rates: dict[str, Any]
    """By optimizer, that of its first param group."""
    options: int
    """A digest of all hyperparameters."""
    steps_all: bool
    """Whether it was given every prepared optimizer."""


class Part(NamedTuple):
    """What one worker adds to a step's row."""

    step: int
    batch: int
    contents: int | None
    squares: dict[int, list[int]] | None
    """A tally of its share of the weights, without the empty bands."""
    logged: logbook.Sums


class EndedStep:
    """It keeps numbers only, and none of the step's data."""

    def __init__(
        self, step: BegunStep, epoch: int, updates: list[Update], squares: torch.Tensor | None, seconds: float
    ) -> None:
        self.index, self.parts = step.index, dict[int, Part]()
        self._epoch, self._updates, self._squares, self._seconds = epoch, updates, squares, seconds
        self._samples, self._micro_batches, self._entries = step.samples, step.micro_batches, step.logbook.entries
        self._batch, self._contents = digest([step.share.trace.sketch, *step.held]), step.share.trace.contents
        numbers = [each for update in updates for each in (*update.result._numbers(), *update.rates.values())]
        self.reading = Reading([squares, *numbers, *(each for entry in self._entries for each in entry)])

    def own_part(self) -> Part:
        read = self.reading
        tally = None if self._squares is None else {n: row for n, row in enumerate(read(self._squares)) if any(row)}
        return Part(self.index, self._batch, self._contents, tally, logbook.sums_of(self._entries, read))

    def row(self, parts: Sequence[Part], logged: Mapping[str, float]) -> Row:
        """With no `parts`, what needs the other workers is left out."""
        updates = [self._fields(update) for update in self._updates]
        last = updates[-1] if updates else {}
        contents = [part.contents for part in parts if part.contents is not None]
        row = {
            "step": self.index,
            "epoch": self._epoch,
            "loss": last.get("loss"),
            "grad_norm": last.get("grad_norm"),
            "weight_norm": _norm([part.squares for part in parts if part.squares is not None]),
            "lr": last.get("lr"),
            "skipped": last.get("skipped"),
            "loss_scale": last.get("loss_scale"),
            "samples": self._samples,
            "micro_batches": self._micro_batches,
            "batch": f"{digest(sorted({part.batch for part in parts} or {self._batch})):08x}",
            "contents": f"{sum(contents) % 2**32:08x}" if contents else None,
            "options": f"{digest([update.options for update in self._updates]):08x}",
            **self._by_optimizer(updates),
            "seconds": round(self._seconds, 6),
            "samples_per_second": round(self._samples / max(self._seconds, 1e-9), 2),
        }
        for name, value in logged.items():
            while name in row:
                name = f"logged/{name}"
            row[name] = value
        return row

    def _fields(self, update: Update) -> dict[str, Any]:
        loss, _, grad_norm, skipped, loss_scale = map(self.reading, update.result._numbers())
        rates = {name: self.reading(rate) for name, rate in update.rates.items()}
        fields = {"loss": loss, "grad_norm": grad_norm, "skipped": bool(skipped), "loss_scale": loss_scale}
        return fields | {"lr": next(iter(rates.values())), "rates": rates}

    def _by_optimizer(self, updates: list[dict[str, Any]]) -> Row:
        """As in `loss/critic`, and `loss/critic#2` for that optimizer's second update."""
        keyed: Row = {}
        times: Counter[str] = Counter()
        for update, fields in zip(self._updates, updates, strict=True):
            is_one_of_several = len(updates) > 1 or not update.steps_all
            own = {f"{key}/{'+'.join(update.rates)}": fields[key] for key in ("loss", "grad_norm") if is_one_of_several}
            if is_one_of_several or len(update.rates) > 1:
                own |= {f"lr/{name}": rate for name, rate in fields["rates"].items()}
            times.update(own.keys())
            keyed |= {key if times[key] == 1 else f"{key}#{times[key]}": value for key, value in own.items()}
        return keyed


def _norm(tallies: list[dict[int, list[int]]]) -> float | None:
    rows = [[0, 0, 0]] * bands.TALLY[0]
    for band, row in (each for tally in tallies for each in tally.items()):
        rows[band] = [total + term for total, term in zip(rows[band], row, strict=True)]
    return bands.total_of_rows(rows) ** 0.5 if tallies else None
