"""Looks inside batches: to slice one that came ready-made, and to compare one between workers."""

import zlib
from array import array
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch

from samestep.nested import children, map_leaves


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
