"""Find the first step at which two runs part, and whether data, hyperparameters or arithmetic did it."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from samestep.checkpoint.storage import location
from samestep.cli import diff_plot
from samestep.cli.pictures import new_figure
from samestep.record import compare
from samestep.record.files import Record
from samestep.record.rows import Row
from samestep.reporting import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs=2, metavar="RUN", help="the directory or URL that engine.checkpoint was given")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw both losses, and their difference")


def run(args: argparse.Namespace) -> int:
    """Returns 0 if the runs are the same, 1 if they differ, and 2 if they could not be compared."""
    try:
        figure = None if args.plot is None else new_figure(args.plot, height=5.2)
        one, other = (Record(location(each)).require() for each in args.runs)
        first = 0 if figure is not None or one.steps.start != other.steps.start else one.alike_until(other)
        found, curves = _Findings(common=max(first - one.steps.start, 0)), diff_plot.Curves()
        for pair in _side_by_side(one, other, first):
            found.add(*pair)
            if figure is not None:
                curves.add(*pair)
            elif found.is_final:
                break
        if not found.common:
            raise ValueError(f"the runs have no step in common: they hold {_span(one.steps)} and {_span(other.steps)}")
        headline, *details = _describe(found, one, other, args.runs)
        print("\n".join(map(printable, [headline, *details])))
        if figure is not None:
            diff_plot.draw(figure, curves, args.runs, headline, found.partings[0][0] if found.partings else None)
            figure.savefig(args.plot, dpi=110)
            print(f"Drawn in {args.plot}")
    except (OSError, ValueError, RuntimeError) as error:
        print(f"samestep diff: {error}", file=sys.stderr)
        return 2
    return 1 if found.partings or any(found.alone) else 0


@dataclass
class _Findings:
    common: int = 0
    alone: list[int] = field(default_factory=lambda: [0, 0])
    """For each run, how many steps only it has."""
    partings: list[tuple[int, dict[str, str]]] = field(default_factory=list)
    """The first. If that is of arithmetic, which may be mere rounding, then also the first that is not."""
    distances: tuple[float, float] = 0.0, 0.0
    """Until then, the first and the largest relative difference."""

    @property
    def is_final(self) -> bool:
        return bool(self.partings) and compare.ARITHMETIC not in self.partings[-1][1]

    def add(self, one: Row | None, other: Row | None) -> None:
        if one is None or other is None:
            self.alone[one is None] += 1
            return
        self.common += 1
        if self.is_final:
            return
        causes = {} if compare.have_same_inputs(one, other) else compare.differences(one, other)
        if causes and compare.ARITHMETIC not in causes:
            self.partings.append((one["step"], causes))
        elif distance := compare.distance(one, other):
            self.partings = self.partings or [(one["step"], compare.differences(one, other))]
            self.distances = self.distances[0] or distance, max(self.distances[1], distance)


def _side_by_side(one: Record, other: Record, first: int) -> Iterator[tuple[Row | None, Row | None]]:
    """Each step from `first` on that either has."""
    rights = other.rows(first)
    right = next(rights, None)
    for left in one.rows(first):
        while right is not None and right["step"] < left["step"]:
            yield None, right
            right = next(rights, None)
        if right is not None and right["step"] == left["step"]:
            yield left, right
            right = next(rights, None)
        else:
            yield left, None
    yield from ((None, each) for each in chain([right] if right else [], rights))


def _describe(found: _Findings, one: Record, other: Record, names: list[str]) -> Iterator[str]:
    if not found.partings:
        yield f"The runs are the same in all {found.common:,} steps{' that both have' if any(found.alone) else ''}."
    for number, (step, causes) in enumerate(found.partings):
        which = " and ".join(causes)
        yield f"Later, at step {step}, the {which} differ too." if number else f"The runs part at step {step}: {which}."
        yield from (f"  {text}" for text in causes.values())
        if compare.ARITHMETIC in causes:
            first, largest = found.distances
            yield f"  the relative difference is {first:.1e} there, and at most {largest:.1e} afterwards"
            yield "  batch and hyperparameters are the same, so it is rounding, the code, the first weights or hardware"
        for change in () if number else compare.changed_settings(one.settings_at(step), other.settings_at(step)):
            yield f"  settings: {change}"
    for name, record, alone in zip(names, (one, other), found.alone, strict=True):
        if alone and not found.partings:
            yield f"{name} has {_span(record.steps)}, of which the other lacks {alone:,}."


def _span(steps: range) -> str:
    return f"steps {steps[0]} to {steps[-1]}"
