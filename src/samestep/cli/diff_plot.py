"""`samestep diff --plot`: two runs' losses, and below them how far apart they are."""

import math
from array import array
from typing import Any

import numpy as np

from samestep.record.rows import Row
from samestep.reporting import printable

_MOST_POINTS = 4000


class Curves:
    """The steps, and each run's loss, which is NaN where it has none."""

    def __init__(self) -> None:
        self.steps, self.losses = array("d"), (array("d"), array("d"))

    def add(self, one: Row | None, other: Row | None) -> None:
        self.steps.append((one or other or {})["step"])
        for losses, row in zip(self.losses, (one, other), strict=True):
            loss = row and row.get("loss")
            losses.append(loss if isinstance(loss, int | float) and math.isfinite(loss) else math.nan)


def draw(figure: Any, curves: Curves, names: list[str], title: str, parting: int | None) -> None:
    upper, lower = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    steps, one, other = map(np.asarray, (curves.steps, *curves.losses))
    lines = upper.plot(*_thinned(steps, one), color="#6baed6", linewidth=3.0)
    lines += upper.plot(*_thinned(steps, other), color="#e6550d", linewidth=1.1)
    for label in upper.legend(lines, map(printable, names), frameon=False).get_texts():
        label.set_parse_math(False)
    upper.set(ylabel="loss", title=title)
    known = np.concatenate([one[~np.isnan(one)], other[~np.isnan(other)]])
    if len(known) and 0 < 100 * known.min() < known.max():  # Or one spike would flatten all the rest.
        upper.set_yscale("log")
    gaps = np.abs(one - other)
    if (gaps > 0).any():
        lower.semilogy(*_thinned(steps, np.where(gaps > 0, gaps, np.nan)), ".", color="#444444", markersize=3)
    else:
        lower.text(0.5, 0.5, "0 at every step", transform=lower.transAxes, ha="center", color="gray")
        lower.set_yticks([])
    lower.set(xlabel="step", ylabel="difference in loss")
    for axes in (upper, lower):
        axes.spines[["top", "right"]].set_visible(False)
        if parting is not None:
            axes.axvline(parting, color="gray", linewidth=0.8, linestyle="--")


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each run of steps, so that a spike stays in the picture."""
    if len(steps) <= _MOST_POINTS:
        return steps, values
    starts = np.linspace(0, len(steps), _MOST_POINTS // 2, endpoint=False).astype(int)
    extremes = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], axis=1)
    return steps[starts].repeat(2), extremes.ravel()
