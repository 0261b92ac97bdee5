"""The GPU back end: one Triton launch works through all tensors, and the host never waits for the device."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from samestep.kernels.formats import BLOCK
from samestep.kernels.gpu_code import THREADS, Passed
from samestep.kernels.gpu_compiler import INTERPRETED, OPTIONS, add_up, check_device, functions, launching_on
from samestep.kernels.gpu_norm import NormLaunch
from samestep.kernels.gpu_tables import Queue, Table, current_queue
from samestep.kernels.kernel import Extent, Kernel, Numbers

__all__ = ["Launch", "NormLaunch", "describe", "types"]

_BY_ADDRESS = {torch.float32: Passed.FLOAT32_ADDRESS, torch.float64: Passed.FLOAT64_ADDRESS}


def types() -> tuple[torch.dtype, ...]:
    """The float types that compile."""
    return torch.float32, torch.bfloat16, torch.float16


def describe(device: torch.device) -> str:
    return f"Triton {triton.__version__} kernel" + " in its interpreter" * INTERPRETED


class Launch:
    """A kernel, set up for tensors of given lengths."""

    def __init__(self, kernel: Kernel, extents: Sequence[Extent], device: torch.device) -> None:
        check_device(device)
        self._code, self._prepare, self._update = functions(kernel)
        self._device, self._count, self._sum_count = device, len(extents), len(kernel.rule.sums)

        rows, chunk_counts, self._chunks = [], [], 0
        for extent in extents:
            blocks = extent.length and extent.length // extent.row * -(-extent.row // BLOCK)
            rows.append((*extent, blocks, self._chunks))
            chunk_counts.append(-(-blocks // self._code.chunk_blocks))
            self._chunks += chunk_counts[-1]
        # A last row says where the last tensor's chunks end.
        self._extents = Table(np.array([*rows, (0, 0, 0, 0, 0, self._chunks)], np.int64), device)
        self._jobs = Table(np.repeat(np.arange(len(extents), dtype=np.int32), chunk_counts), device)

    def bind(self, addresses: np.ndarray) -> None:
        """Takes an int64 for each tensor and column, the step count's last. Called whenever one has changed."""
        self._addresses = Table(np.array(addresses, np.int64, order="C"), self._device)

    def __call__(self, numbers: Numbers, taken: Tensor | None) -> Tensor:
        """Queues it on the device's current stream. `taken` and the result are float64, a row for each tensor."""
        with launching_on(self._device):
            return self._launch(numbers, taken, current_queue(self._device))

    def _launch(self, numbers: Numbers, taken: Tensor | None, queue: Queue) -> Tensor:
        values = [self._local(name, numbers[name], queue) for name in self._code.graph.numbers]
        addresses, extents = self._addresses.on_device(queue), self._extents.on_device(queue)
        # Scratch memory is asked for on every call, which leaves streams and graphs to torch's allocator.
        records = torch.empty(self._count * self._code.record_size, dtype=torch.int32, device=self._device)
        sums = torch.empty(self._count, self._sum_count, dtype=torch.float64, device=self._device)
        partial_sums = sums.new_empty(max(self._chunks, 1), self._sum_count) if self._sum_count else None
        taken = None if taken is None else taken.to(self._device, torch.float64).contiguous()

        self._prepare[(-(-self._count // THREADS),)](
            records, addresses, extents, taken, self._count, *_words(values), **OPTIONS
        )
        if self._chunks:
            jobs = self._jobs.on_device(queue)
            self._update[(self._chunks,)](records, addresses, extents, jobs, partial_sums, **OPTIONS)
        if self._sum_count:
            add_up[self._count, self._sum_count](sums, partial_sums, extents, self._sum_count, **OPTIONS)
        return sums

    def _local(self, name: str, value: Any, queue: Queue) -> float | Tensor:
        """A Python number, or a float32 or float64 tensor on this device."""
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu and self._device.type != "cpu":
            if queue.capturing:
                raise RuntimeError(
                    f"{name} is a tensor on the CPU, so a CUDA graph would not see it change: "
                    f"put it on {self._device}, or pass a float to keep it fixed"
                )
            return value.item()
        if value.device == self._device and value.dtype in _BY_ADDRESS and type(value) is Tensor:
            return value
        # A DTensor has no address of its own.
        plain = value.full_tensor() if hasattr(value, "full_tensor") else value
        return plain.detach().to(self._device, torch.float64)


def _words(values: Sequence[float | Tensor]) -> list[int]:
    """The arguments `kinds, word0, word1, ...` of `prepare`. Triton would pass a Python float as a float32."""
    kinds, floats = 0, [0.0 if isinstance(value, Tensor) else value for value in values]
    words = list(struct.unpack(f"{len(values)}q", struct.pack(f"{len(values)}d", *floats)))
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            words[place] = value.data_ptr()
            kinds |= _BY_ADDRESS[value.dtype] << 2 * place
    return [kinds, *words]
