"""Looks inside batches: to slice one that came ready-made, and to compare one between workers or runs."""

import zlib
from array import array
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch

from samestep.nested import children, map_leaves, tensors_in
from samestep.tensors import fingerprint as tensor_fingerprint


class Rows:
    """A batch that the dataset made itself (`batch_size=None`), as a sequence of samples.

    It has samples to slice if all its arrays and lists of strings are equally long and it holds no bare number.
    Anything else counts as one sample.
    """

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        lengths = set(_lengths(batch))
        self.length = (lengths.pop() if len(lengths) == 1 else None) or 1

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice) -> Any:
        if rows.stop - rows.start == self.length:
            return self.batch
        return map_leaves(lambda column: column[rows], self.batch, _is_column)


def _is_column(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, str | bytes) for item in value)
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _lengths(value: Any) -> list[int | None]:
    if _is_column(value):
        return [len(value)]
    if value is None or isinstance(value, str):
        return []
    items = children(value)
    return [None] if items is None else [length for item in items for length in _lengths(item)]


def fingerprint(value: Any, start: int = 0) -> int:
    """A checksum of indices or samples that is the same in every process. Objects of unknown types add nothing."""
    if type(value) is list and value and type(value[0]) is int:
        with suppress(TypeError, OverflowError):
            return zlib.crc32(array("q", value), start)
    if (items := children(value)) is not None:
        for item in items:
            start = fingerprint(item, start)
        return start
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return fingerprint(value.tolist(), start) if value.dtype == object else zlib.crc32(value.tobytes(), start)
    return zlib.crc32(repr(value).encode(), start) if isinstance(value, str | bytes | Number) else start


def contents_of(micro_batch: Any, place: int) -> int:
    """A checksum of all its values on the host. Its parts add up, since a dict's order may differ between processes."""
    total, pending = 0, [micro_batch]
    while pending:
        value = pending.pop()
        try:  # A batch can hold anything, and the record must not be what ends a run.
            if isinstance(value, torch.Tensor):
                total += tensor_fingerprint(value, place) if value.is_cpu else 0
            elif isinstance(value, np.ndarray | str | bytes | Number):
                total += fingerprint(value, place)
            elif type(value) is list and value and type(value[0]) in (int, float):
                total += zlib.crc32(array("d", value), place)
            else:
                pending += tensors_in(value) if (items := children(value)) is None else items
        except Exception:
            continue
    return total
