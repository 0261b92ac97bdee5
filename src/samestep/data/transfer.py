"""Moves batches to the device, ahead of their use where the device has streams."""

import functools
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import torch

from samestep.nested import map_leaves, tensors_in


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` on `device`, in containers of the same types."""

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            # A copy to the host that does not block could be read before it has arrived.
            return value.to(device, non_blocking=has_streams(device))
        return value.to(device)

    return map_leaves(move, batch, lambda value: callable(getattr(value, "to", None)) and not isinstance(value, type))


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


class Copy:
    """A batch on its way to the device, on a side stream."""

    def __init__(self, batch: Any, device: torch.device) -> None:
        self._device = device
        with _side_stream(device) as stream:
            self._batch = to_device(batch, device)
            self._arrived = stream.record_event()

    def result(self) -> Any:
        """The batch, safe to use on the current stream."""
        stream = torch.accelerator.current_stream(self._device)
        stream.wait_event(self._arrived)
        for tensor in tensors_in(self._batch):
            if tensor.device == self._device:
                # Its memory belongs to the side stream, which would reuse it while this stream still reads it.
                tensor.record_stream(stream)
        return self._batch


def prefetched(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """The batches on `device`. Where it has streams, each is copied while the one before it is in use."""
    if not has_streams(device):
        return (to_device(batch, device) for batch in batches)
    copies = (batch if isinstance(batch, Copy) else Copy(batch, device) for batch in batches)
    return (current.result() for current, _ in pairwise(chain(copies, [None])) if current is not None)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device=device)
