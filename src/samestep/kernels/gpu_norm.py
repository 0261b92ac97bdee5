"""The tally of `bands` on a GPU, in one Triton launch with a program for each piece."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from samestep.kernels import bands
from samestep.kernels.gpu_compiler import OPTIONS, check_device, launching_on
from samestep.kernels.gpu_tables import Table, current_queue

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.int16, torch.float16: tl.float16}
_COPIES = tl.constexpr(64)
"""Programs add to this many tallies in rotation, since additions to one address wait for each other."""
_PIECE, _BANDS = tl.constexpr(bands.PIECE), tl.constexpr(bands.TALLY[0])
_INFINITE, _NOT_A_NUMBER = tl.constexpr(bands.INFINITE), tl.constexpr(bands.NOT_A_NUMBER)
_EXPONENT_OF_BAND_0, _EXPONENTS_IN_BAND = tl.constexpr(bands.EXPONENT_OF_BAND_0), tl.constexpr(bands.EXPONENTS_IN_BAND)
_DIGIT_BITS, _SHIFTER_OF_BAND_0 = tl.constexpr(bands.DIGIT_BITS), tl.constexpr(bands.SHIFTER_OF_BAND_0)


@triton.jit
def _add_digits(row: tl.tensor, shifted: tl.tensor, shifter_bits: tl.tensor) -> None:
    digits = tl.sum(shifted.to(tl.int64, bitcast=True)) - shifter_bits * _PIECE
    tl.atomic_add(row + 1, digits >> 32, sem="relaxed")
    tl.atomic_add(row + 2, digits - (digits >> 32 << 32), sem="relaxed")


@triton.jit
def _add_piece(tally: tl.tensor, stored: tl.tensor) -> None:
    # A bfloat16 comes as its bits, which is how Triton's interpreter can read it.
    x = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True) if stored.dtype == tl.int16 else stored.to(tl.float32)
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    exponent = largest.to(tl.float32, bitcast=True).to(tl.float64).to(tl.int64, bitcast=True) >> 52
    band = tl.minimum(tl.maximum((exponent - _EXPONENT_OF_BAND_0) // _EXPONENTS_IN_BAND, 1), _INFINITE)
    band = tl.where(largest > 0x7F800000, _NOT_A_NUMBER, band)

    first_bits = (band * _DIGIT_BITS << 52) + _SHIFTER_OF_BAND_0
    second_bits = ((band - 1) * _DIGIT_BITS << 52) + _SHIFTER_OF_BAND_0
    shifter = first_bits.to(tl.float64, bitcast=True)
    wide = x.to(tl.float64)
    first = tl.fma(wide, wide, shifter)
    second = tl.fma(wide, wide, (shifter + second_bits.to(tl.float64, bitcast=True)) - first)
    tl.atomic_add(tally + band * 3, 1, sem="relaxed")
    _add_digits(tally + band * 3, first, first_bits)
    _add_digits(tally + band * 3 - 3, second, second_bits)


@triton.jit
def tally_pieces(
    tallies: tl.tensor, addresses: tl.tensor, extents: tl.tensor, jobs: tl.tensor, stored: tl.constexpr
) -> None:
    """`extents` has each tensor's length and the number of its first piece, and `jobs` each piece's tensor."""
    job = tl.load(jobs + tl.program_id(0))
    first = (tl.program_id(0) - tl.load(extents + job * 2 + 1)) * _PIECE
    left = tl.load(extents + job * 2) - first
    address = tl.load(addresses + job) + first * (stored.primitive_bitwidth // 8)
    tally, places = tallies + tl.program_id(0) % _COPIES * _BANDS * 3, tl.arange(0, _PIECE)
    if (left >= _PIECE) & (address % 16 == 0):
        _add_piece(tally, tl.load(tl.multiple_of(address.to(tl.pointer_type(stored)), 16) + places))
    else:
        exists = places < tl.minimum(left, _PIECE).to(tl.int32)
        _add_piece(tally, tl.load(address.to(tl.pointer_type(stored)) + places, mask=exists, other=0))


class NormLaunch:
    """The tally of tensors of one type and given lengths."""

    def __init__(self, dtype: torch.dtype, lengths: Sequence[int], device: torch.device) -> None:
        check_device(device)
        pieces = -(-np.array(lengths, np.int64) // bands.PIECE)
        self._type, self._device, self._pieces = _TYPES[dtype], device, int(pieces.sum())
        self._extents = Table(np.stack([np.array(lengths, np.int64), pieces.cumsum() - pieces], 1), device)
        self._jobs = Table(np.repeat(np.arange(len(lengths), dtype=np.int32), pieces), device)

    def bind(self, addresses: np.ndarray) -> None:
        """Takes an int64 for each tensor. Called whenever one has changed."""
        self._addresses = Table(np.array(addresses, np.int64), self._device)

    def __call__(self) -> Tensor:
        tallies = torch.zeros(_COPIES.value, *bands.TALLY, dtype=torch.int64, device=self._device)
        if self._pieces:
            with launching_on(self._device):
                queue = current_queue(self._device)
                tables = (table.on_device(queue) for table in (self._addresses, self._extents, self._jobs))
                tally_pieces[(self._pieces,)](tallies, *tables, self._type, **OPTIONS)
        return tallies.sum(0)
