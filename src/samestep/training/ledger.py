"""Keeps each micro-batch's weight and loss until the update, and totals them over workers."""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from samestep.scalars import Scalar, on_device, where
from samestep.workers import Workers
from samestep.workers.metrics import check_same_data

_HEAD = struct.Struct("?I")  # whether backward was called, and the data's fingerprint


class Totals(NamedTuple):
    loss: Scalar  # Σ weight·loss
    weight: Scalar
    units: Scalar  # Σ weight/unit: how many times the mean the summed gradients are


@dataclass(slots=True)
class Entry:
    weight: Scalar
    unit: float
    loss: Scalar
    slot: int


class Ledger:
    """`device` is where the totals are kept so that nothing waits for it, or `None` for the host."""

    def __init__(self, workers: Workers, device: torch.device | None) -> None:
        self._workers = workers
        self._device = device
        self.entries: dict[object, Entry] = {}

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
        if key in self.entries:
            same = self.entries[key].weight == number
            problem = "backward calls on one micro-batch must give the same weight: rescale one loss to the other's"
            if isinstance(same, torch.Tensor):
                torch._assert_async(same, problem)
            elif not same:
                raise ValueError(f"{problem} (this gave {number:g}, the first {self.entries[key].weight:g})")
        return number

    def add(self, key: object, weight: Scalar, unit: float, loss: torch.Tensor, slot: int) -> None:
        """Notes a backward call. Those with the same key add up, and their weight counts once."""
        entry = self.entries.setdefault(key, Entry(weight, unit, 0.0, slot))
        entry.loss = entry.loss + self.number(loss)

    def settle(self, slots: list[int], fingerprint: int, flags: int, bits: int) -> tuple[Totals | None, int]:
        """One message between the workers: the totals (`None` without any backward call), and the union of `flags`.

        The worker of rank r has `slots[r]` slots, and they are added in order.
        """
        width = max(slots)
        rows: list[list[Scalar]] = [[0.0, 0.0, 0.0] for _ in range(width)]
        for entry in self.entries.values():
            terms = where(entry.weight > 0, entry.weight * entry.loss, 0.0), entry.weight, entry.weight / entry.unit
            rows[entry.slot] = [total + term for total, term in zip(rows[entry.slot], terms, strict=True)]
        called = bool(self.entries)
        known = [number if isinstance(number, float) else math.nan for row in rows for number in row]
        if self._workers.world_size > 1:
            numbers = struct.Struct(f"{len(known)}d")
            own = _HEAD.pack(called, fingerprint) + numbers.pack(*known) + flags.to_bytes(-(-bits // 8))
            messages = self._workers.exchange("engine.step", own)
            heads = [_HEAD.unpack_from(message) for message in messages]
            check_same_data([each for _, each in heads])
            called = any(each for each, _ in heads)
            for message in messages:
                flags |= int.from_bytes(message[_HEAD.size + numbers.size :])
            known = [number for message in messages for number in numbers.unpack_from(message, _HEAD.size)]
        if not called:
            return None, flags
        totals = Totals(sum(known[0::3]), sum(known[1::3]), sum(known[2::3]))
        if self._device is None:
            return totals, flags
        # Weights that every worker gave as plain numbers stay so, and then only a norm can make a skip uncertain.
        from_device = self._total_on_device(rows, slots, self._device)
        return (from_device if math.isnan(totals.weight) else totals._replace(loss=from_device.loss)), flags

    def _total_on_device(self, rows: list[list[Scalar]], slots: list[int], device: torch.device) -> Totals:
        own = torch.stack([on_device(number, device) for row in rows for number in row]).view(-1, 3)
        everyone = [own]
        if self._workers.world_size > 1:
            everyone = [torch.empty_like(own) for _ in slots]
            dist.all_gather(everyone, own, group=self._workers.gradient_group)
        return Totals(*torch.cat([each[:count] for each, count in zip(everyone, slots, strict=True)]).sum(0).unbind())
