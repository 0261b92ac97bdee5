"""Tensors in safetensors files, read a few rows at a time through byte ranges, and written one at a time.

`read_range` and a file's size are all that reading needs of the storage. Nothing is mapped into memory, so a worker
holds only the bytes that it has asked for.
"""

import ctypes
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.checkpoint.storage import Location
from samestep.tensors import row_count

_BAND_BYTES = 2**22
_HEADER_BYTES = 10**8  # safetensors' own limit
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F4": torch.float4_e2m1fn_x2,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class DamagedFileError(ValueError):
    """A file is missing, or does not hold what was written to it."""

    @classmethod
    def at(cls, file: Location, fault: str) -> "DamagedFileError":
        return cls(f"{file} is damaged: {fault}")


class Region(NamedTuple):
    """Consecutive rows of a tensor, and the byte of a file at which they start."""

    file: Location
    start: int
    rows: range


class Stored(NamedTuple):
    """A tensor whose rows lie in one file or several."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    regions: Sequence[Region]

    @property
    def rows(self) -> range:
        return range(row_count(self.shape))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def empty(self, rows: range) -> Tensor:
        return torch.empty((len(rows), *self.shape[1:]) if self.shape else (), dtype=self.dtype, device="cpu")

    def read(self, rows: range | None = None) -> Tensor:
        """The tensor, or some of its rows, in host memory of its own."""
        rows = self.rows if rows is None or not self.shape else rows
        tensor = self.empty(rows)
        for file, start, held in self.regions if tensor.numel() else ():
            first, stop = max(rows.start, held.start), min(rows.stop, held.stop)
            if first < stop:
                target = bytes_of(tensor)[(first - rows.start) * self.row_bytes : (stop - rows.start) * self.row_bytes]
                read_range(file, start + (first - held.start) * self.row_bytes, target)
        return tensor


def bands(tensor: Tensor, rows: range | None = None) -> Iterator[tuple[Tensor, range]]:
    """A tensor that holds `rows` of a whole one, as views of a few megabytes, each with the rows that it holds."""
    if tensor.ndim == 0:
        yield tensor, range(1)
        return
    rows = range(len(tensor)) if rows is None else rows
    for band in cut(rows, math.prod(tensor.shape[1:]) * tensor.itemsize):
        yield tensor[band.start - rows.start : band.stop - rows.start], band


def cut(rows: range, row_bytes: int) -> Iterator[range]:
    """Rows in bands of a few megabytes."""
    step = max(_BAND_BYTES // max(row_bytes, 1), 1)
    return (rows[first : first + step] for first in range(0, len(rows), step))


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller must keep alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def file_size(file: Location) -> int:
    if (size := file.size()) is None:
        raise DamagedFileError.at(file, "it is missing")
    return size


def read_range(file: Location, start: int, target: memoryview) -> None:
    """Fills `target` with the file's bytes from `start` on."""
    if file.read_into(target, start) != len(target):
        raise DamagedFileError.at(file, f"it ends before byte {start + len(target):,}")


def read_header(file: Location) -> dict[str, Stored]:
    """The tensors of a safetensors file, once it is known that the file is long enough for all."""
    size, prefix = file_size(file), bytearray(8)
    read_range(file, 0, memoryview(prefix)[:size])
    length = int.from_bytes(prefix, "little")
    if length > _HEADER_BYTES:
        raise DamagedFileError.at(file, "it does not start as a safetensors file does")
    if size < 8 + length:  # An object store would refuse the range.
        raise DamagedFileError.at(file, f"it ends before byte {8 + length:,}")
    text = bytearray(length)
    read_range(file, 8, memoryview(text))
    try:
        entries = json.loads(text).items()
        tensors = {name: _stored(file, 8 + length, entry) for name, entry in entries if name != "__metadata__"}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DamagedFileError.at(file, f"its header cannot be read ({error!r})") from None
    ends = (each.regions[0].start + len(each.rows) * each.row_bytes for each in tensors.values())
    if (needed := max(ends, default=0)) > size:
        raise DamagedFileError.at(file, f"it is cut off, with {size:,} bytes of {needed:,}")
    return tensors


def _stored(file: Location, data_start: int, entry: dict[str, Any]) -> Stored:
    shape, (begin, end) = list(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise ValueError("a shape or an offset is not a whole number")
    if entry["dtype"] == "F4" and shape:  # The file counts numbers, and torch counts pairs of them.
        shape[-1] //= 2
    dtype = _DTYPES[entry["dtype"]]
    if end - begin != math.prod(shape) * dtype.itemsize:
        raise ValueError("a tensor's bytes do not match its shape")
    return Stored(dtype, tuple(shape), [Region(file, data_start + begin, range(row_count(shape)))])


def in_file_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Wide types first, so that each tensor starts at a multiple of its element's size."""
    return dict(sorted(tensors.items(), key=lambda pair: -pair[1].itemsize))


def header_for(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """The start of a safetensors file, after which come the bytes of tensors like these, in this order."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES:
            raise TypeError(f"{name} is {tensor.dtype}, which a safetensors file cannot hold")
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        if code == "F4" and shape:
            shape[-1] *= 2
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
