"""Keeps each micro-batch's weight and loss until the update, and totals them over workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from samestep.scalars import Scalar, on_device, where
from samestep.torch_private import assert_on_device
from samestep.workers import Workers
from samestep.workers.messages import wait

Terms = list[tuple[float | None, ...]]
"""One worker's addends of `Totals`. `None` stands for a number that is on the device."""


class Totals(NamedTuple):
    loss: Scalar  # Σ weight·loss
    weight: Scalar
    units: Scalar  # Σ weight/unit: how many times the mean the summed gradients are


@dataclass(slots=True)
class _Line:
    weight: Scalar
    unit: float
    loss: Scalar


class Ledger:
    """`device` is where numbers are kept so that nothing waits for it, or `None` for the host."""

    def __init__(self, workers: Workers, device: torch.device | None, bitwise: bool) -> None:
        self._workers, self._device, self._bitwise = workers, device, bitwise
        self._lines: dict[object, _Line] = {}

    def number(self, value: Scalar) -> Scalar:
        """A weight or a loss as it is kept here."""
        if isinstance(value, torch.Tensor) and self._device is not None and value.device.type == self._device.type:
            return on_device(value.detach().reshape(()), self._device)
        return float(value.item() if isinstance(value, torch.Tensor) else value)

    def checked_weight(self, key: object, weight: Scalar) -> Scalar:
        try:
            number = self.number(weight)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if isinstance(number, float) and not 0 <= number < math.inf:
            raise ValueError(f"weight={weight!r} must be one number, 0 or more: the count of items that loss averages")
        if key in self._lines:
            same = self._lines[key].weight == number
            problem = "backward calls on one micro-batch must give the same weight: rescale one loss to the other's"
            if isinstance(same, torch.Tensor):
                assert_on_device(same, problem)
            elif not same:
                raise ValueError(f"{problem} (this gave {number:g}, the first {self._lines[key].weight:g})")
        return number

    def add(self, key: object, weight: Scalar, unit: float, loss: torch.Tensor) -> None:
        """Notes a backward call. Those with the same key add up, and their weight counts once."""
        line = self._lines.setdefault(key, _Line(weight, unit, 0.0))
        line.loss = line.loss + self.number(loss)

    def clear(self) -> None:
        self._lines = {}

    def terms(self) -> Terms:
        """What the other workers need for `totals`. Empty if there was no backward call."""
        return [tuple(each if isinstance(each, float) else None for each in row) for row in self._rows()]

    def totals(self, everyone: Sequence[Terms]) -> Totals:
        """From all workers' `terms`. They are added in the order of their size, which no cut of the batch changes."""
        columns = [[row[column] for terms in everyone for row in terms] for column in range(len(Totals._fields))]
        known = [None if None in column else float(sum(sorted(column))) for column in columns]  # type: ignore[type-var, arg-type]
        if None not in known:
            return Totals(*known)  # type: ignore[arg-type]
        # Weights that every worker gave as plain numbers stay so, and then only a norm can make a skip uncertain.
        from_device = self._totals_on_device([len(terms) for terms in everyone])
        return Totals(*(other if number is None else number for number, other in zip(known, from_device, strict=True)))

    def _rows(self) -> list[tuple[Scalar, ...]]:
        rows: list[tuple[Scalar, ...]] = [
            (where(line.weight > 0, line.weight * line.loss, 0.0), line.weight, line.weight / line.unit)
            for line in self._lines.values()
        ]
        return rows if self._bitwise or len(rows) < 2 else [tuple(map(sum, zip(*rows, strict=True)))]

    def _totals_on_device(self, lengths: list[int]) -> Sequence[torch.Tensor]:
        assert self._device is not None
        rows = self._rows()
        rows += [(0.0, 0.0, 0.0)] * (max(lengths) - len(rows))
        own = torch.stack([on_device(number, self._device) for row in rows for number in row]).view(-1, 3)
        everyone = [own]
        if self._workers.world_size > 1:
            everyone = [torch.empty_like(own) for _ in lengths]
            wait(dist.all_gather(everyone, own, group=self._workers.group_for(self._device), async_op=True))
        joined = torch.cat([each[:length] for each, length in zip(everyone, lengths, strict=True)])
        return (joined.sort(0).values if self._bitwise else joined).sum(0).unbind()
