"""Keeps each micro-batch's weight and loss until the update, and totals them over workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.parallel.gradients import Backward, Turn
from samestep.precision import LossScale
from samestep.scalars import Scalar, divide, is_one, on_device, where
from samestep.torch_private import assert_on_device
from samestep.workers import Workers
from samestep.workers.messages import wait

_MIXED = (
    "this update has losses with reduction='mean' and with 'sum' (which backward_global's is), and no one number to "
    "divide by: give all reduction='sum', and divide each mean's sum by step.total(count) yourself"
)
_SEVERAL_BATCHES = (
    "this update has means over different global batches, which could be added or averaged: call engine.step after "
    "each, join the batches, or use reduction='sum' and divide each loss by its own total"
)


class Terms(NamedTuple):
    """One worker's addends of `Totals`. `None` stands for a number that is on the device."""

    rows: list[tuple[float | None, ...]]
    reduction: str


class Totals(NamedTuple):
    loss: Scalar  # the step's
    weight: Scalar
    units: Scalar  # how many times the step's gradient the summed ones are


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
        self._reduction = ""
        self._batch: object = None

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

    def expect(self, reduction: str, batch: object) -> None:
        """Refuses a loss that cannot be added to those so far. `batch` tells global batches apart, if it is given."""
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction={reduction!r} is unknown: use 'mean' or 'sum'")
        if self._lines and reduction != self._reduction:
            raise ValueError(_MIXED)
        if self._lines and reduction == "mean" and None not in (batch, self._batch) and batch != self._batch:
            raise ValueError(_SEVERAL_BATCHES)
        self._reduction, self._batch = reduction, batch

    def add(self, key: object, weight: Scalar, unit: float, loss: Scalar) -> None:
        """Notes a backward call. Those with the same key add up, and their weight counts once."""
        line = self._lines.setdefault(key, _Line(weight, unit, 0.0))
        line.loss = line.loss + self.number(loss)

    def clear(self) -> None:
        self._lines, self._reduction, self._batch = {}, "", None

    def terms(self) -> Terms:
        """What the other workers need for `totals`. It has no rows if there was no backward call."""
        rows = [tuple(each if isinstance(each, float) else None for each in row) for row in self._rows()]
        return Terms(rows, self._reduction)

    def totals(self, everyone: Sequence[Terms]) -> Totals:
        """From all workers' `terms`. They are added in the order of their size, which no cut of the batch changes."""
        if len(reductions := {terms.reduction for terms in everyone if terms.rows}) > 1:
            raise ValueError(_MIXED)
        columns: list[Any] = list(zip(*(row for terms in everyone for row in terms.rows), strict=True))
        sums: list[Any] = [None if None in column else float(sum(sorted(column))) for column in columns]
        if None in sums:
            # Weights that every worker gave as plain numbers stay so, and then only a norm can make a skip uncertain.
            from_device = self._totals_on_device([len(terms.rows) for terms in everyone])
            sums = [other if number is None else number for number, other in zip(sums, from_device, strict=True)]
        loss, weight, units = sums
        return Totals(loss, weight, 1.0) if reductions == {"sum"} else Totals(divide(loss, weight), weight, units)

    def _rows(self) -> list[tuple[Scalar, ...]]:
        rows: list[tuple[Scalar, ...]] = [
            (where(line.weight > 0, self._share_of_loss(line), 0.0), line.weight, line.weight / line.unit)
            for line in self._lines.values()
        ]
        return rows if self._bitwise or len(rows) < 2 else [tuple(map(sum, zip(*rows, strict=True)))]

    def _share_of_loss(self, line: _Line) -> Scalar:
        return line.loss if self._reduction == "sum" else line.weight * line.loss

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


def scaled_backward(loss: torch.Tensor, factor: Scalar, loss_scale: LossScale, turn: Turn) -> Backward:
    """The backward pass for `factor` times a loss. Of that factor, some may have to wait for the gradients."""
    if not loss.requires_grad:
        raise RuntimeError("this loss has no gradient: compute it outside no_grad, from parameters that train")
    may_be_zero = isinstance(factor, torch.Tensor) or factor == 0  # Afterwards, 0 can still discard a NaN.
    if may_be_zero or (factor > 1 and loss_scale.enabled):  # A count of tokens would overflow fp16.
        early, late = loss_scale.value, factor
    else:
        early, late = loss_scale.value * factor, 1.0
    if is_one(early):
        return Backward(loss, late, turn)
    early = early.to(loss.device) if isinstance(early, torch.Tensor) else early
    return Backward((loss.float() if loss.element_size() < 4 else loss) * early, late, turn)
