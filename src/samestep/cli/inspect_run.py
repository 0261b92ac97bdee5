"""What `samestep inspect` says of a run as a whole."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from samestep.checkpoint import best, store
from samestep.checkpoint.format import read_manifest
from samestep.record.files import DamagedRecord, Record
from samestep.record.rows import FIELDS
from samestep.reporting import listing

_NOT_SHOWN = frozenset(FIELDS) - {"loss", "grad_norm", "lr", "samples", "seconds", "skipped"}
_MOST_STARTS = 5


@dataclass(slots=True)
class _Curve:
    last: tuple[float, int] = math.nan, 0
    lowest: tuple[float, int] = math.inf, 0
    highest: tuple[float, int] = -math.inf, 0
    first_not_finite: int | None = None

    def add(self, value: float, step: int) -> None:
        self.last = point = value, step
        if not math.isfinite(value):
            self.first_not_finite = step if self.first_not_finite is None else self.first_not_finite
            return
        if value < self.lowest[0]:
            self.lowest = point
        if value > self.highest[0]:
            self.highest = point

    def __str__(self) -> str:
        points = {"last": self.last, "lowest": self.lowest, "highest": self.highest}
        varies = self.lowest[0] < self.highest[0]
        facts = [
            f"{name} {value:.5g} (step {step})" for name, (value, step) in points.items() if varies or name == "last"
        ]
        if self.first_not_finite is not None:
            facts.append(f"first not finite at step {self.first_not_finite}")
        return ", ".join(facts)


def facts_of_run(record: Record) -> Iterator[tuple[str, str]]:
    yield "run", str(record.run)
    try:
        yield from _steps(record)
    except DamagedRecord as error:  # The checkpoints are worth a look all the same.
        yield "record", str(error)
    for number, step in enumerate(shown := record.starts[-_MOST_STARTS:]):
        settings = record.settings_at(step)
        earlier = (
            "" if number or shown == record.starts else f" (after {len(record.starts) - len(shown)} earlier starts)"
        )
        how = f" on {settings['world_size']} worker(s), {settings.get('strategy')}" if "world_size" in settings else ""
        yield "" if number else "started", f"at step {step}{how}{earlier}"
    kept = [step for step in store.named_steps(record.run) if store.is_checkpoint(record.run / store.step_name(step))]
    yield "checkpoints", f"at steps {listing(reversed(kept))}" if kept else "none yet"
    with suppress(OSError, ValueError, KeyError):
        manifest = read_manifest(record.run / best.DIRECTORY)
        yield (
            "best",
            f"{manifest['best']['name']} was {float(manifest['best']['value']):.5g} in step {manifest['step'] - 1}",
        )


def _steps(record: Record) -> Iterator[tuple[str, str]]:
    curves: dict[str, _Curve] = {}
    totals = {"samples": 0.0, "seconds": 0.0, "skipped": 0.0}
    for row in record.rows():
        for name, value in row.items():
            if name in _NOT_SHOWN or not isinstance(value, (int, float)):
                continue
            if name in totals:
                totals[name] += value if math.isfinite(value) else 0
            else:
                (curves.get(name) or curves.setdefault(name, _Curve())).add(value, row["step"])
    samples, seconds, skipped = totals.values()
    yield "steps", f"{record.steps[0]} to {record.steps[-1]}, {skipped:,.0f} skipped"
    yield (
        "speed",
        f"{samples:,.0f} samples in {timedelta(seconds=round(seconds))}, {samples / max(seconds, 1e-9):,.0f} a second",
    )
    for name, curve in curves.items():
        yield name, str(curve)
