"""BatchNorm's running statistics, in a form that lets workers' parts be put together.

BatchNorm's update is r ← (1 − m)·r + m·statistic. Every micro-batch starts from the step's r, and what it did is
noted as (k, b): k updates that make r into (1 − m)ᵏ·r + b. Such notes compose in micro-batch order, on any worker.
"""

from typing import Any

import torch

from samestep.scalars import with_float64
from samestep.torch_private import copy_each


class Statistics:
    """The running statistics of all BatchNorm layers, as float64 rows: each element's count, and its value.

    A layer with `momentum=None` keeps a plain average. Its value here is the sum, which follows r ← r + statistic.
    """

    def __init__(self, layers: list[Any]) -> None:
        self._values = [buffer.data for layer in layers for buffer in (layer.running_mean, layer.running_var)]
        self._counts = [layer.num_batches_tracked.data for layer in layers]
        self._sizes = [len(value) for value in self._values]
        self.key = self.key_of(layers)
        momenta = [layer.momentum for layer in layers for _ in range(2)]
        sizes, device = torch.tensor(self._sizes), self._values[0].device
        self._device = device = with_float64(device)

        def per_element(numbers: list[Any], dtype: torch.dtype) -> torch.Tensor:
            return torch.tensor(numbers, dtype=dtype).repeat_interleave(sizes).to(device)

        self._layer = per_element([number // 2 for number in range(len(momenta))], torch.int64)
        self._averages = per_element([momentum is None for momentum in momenta], torch.bool)
        self._decay = per_element([1 - (momentum or 0) for momentum in momenta], torch.float64)
        self._firsts = (sizes.cumsum(0) - sizes)[::2].to(device)

    @staticmethod
    def key_of(layers: list[Any]) -> list[Any]:
        return [(layer.running_mean.data_ptr(), layer.running_var.data_ptr(), layer.momentum) for layer in layers]

    def read(self) -> torch.Tensor:
        counts = self._joined([count.view(1) for count in self._counts])[self._layer]
        return torch.stack([counts, self._joined(self._values) * self._multiplier(counts)])

    def write(self, state: torch.Tensor) -> None:
        values = state[1] / self._multiplier(state[0])
        copy_each(self._values, self._narrowed(values).split(self._sizes))
        copy_each(self._counts, state[0][self._firsts].long().unbind())

    def difference(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        updates = after[0] - before[0]
        return torch.stack([updates, after[1] - self._kept(before, updates)])

    def compose(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """A state or a note, followed by another note."""
        return torch.stack([first[0] + second[0], self._kept(first, second[0]) + second[1]])

    def _joined(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        if any(tensor.device != self._device for tensor in tensors):
            tensors = [tensor.to(self._device) for tensor in tensors]
        return torch.cat(tensors).double()

    def _narrowed(self, values: torch.Tensor) -> torch.Tensor:
        return values if with_float64(device := self._values[0].device) == device else values.float()

    def _kept(self, state: torch.Tensor, updates: torch.Tensor) -> torch.Tensor:
        # An average's starting value counts for nothing once there is a first statistic.
        return torch.where(self._averages & (state[0] == 0) & (updates > 0), 0, self._decay**updates * state[1])

    def _multiplier(self, counts: torch.Tensor) -> torch.Tensor:
        return torch.where(self._averages, counts.clamp(min=1), 1)
