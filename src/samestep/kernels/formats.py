"""How a number is stored. Each format is written once, in integer arithmetic, so every back end stores the same bytes.

A format has one or two parts, each a tensor. A part narrower than float32 reaches `decode` as its bits, sign-extended
to int32, and what `encode` returns is cut to the part's width. `noise` is 32 random bits for each element.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from samestep.kernels.ops import Ops, Value, at_least, at_most, top_bits

BLOCK = 64
"""Elements that share a scale. A row's last block may be shorter."""

_SIGN = -(1 << 31)
_MAGNITUDE = (1 << 31) - 1
_EXPONENT = 0xFF << 23
_NAN = 0x7FC00000
_SMALLEST_NORMAL = 1 << 23
_FP16_NORMAL = 2.0**-14
_FP16_NORMAL_BITS = 113 << 23
_FP16_REBIAS = 112 << 23
_FP16_LARGEST = 65504.0
_INFINITY = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


class Part(NamedTuple):
    """One tensor of a format. Its key in the optimizer's state is the value's name and this suffix."""

    suffix: str
    dtype: torch.dtype
    per_block: bool = False


class Format:
    stochastic = True

    @property
    def parts(self) -> tuple[Part, ...]:
        raise NotImplementedError

    def decode(self, ops: Ops, *stored: Value) -> Value:
        raise NotImplementedError

    def encode(self, ops: Ops, x: Value, noise: Value) -> tuple[Value, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class Plain(Format):
    """float32 or wider, as it is."""

    dtype: torch.dtype
    flush: bool = False
    stochastic = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part("", self.dtype),)

    def decode(self, ops: Ops, *stored: Value) -> Value:
        return stored[0]

    def encode(self, ops: Ops, x: Value, noise: Value) -> tuple[Value, ...]:
        return (_flushed(ops, x) if self.flush else x,)


@dataclass(frozen=True)
class Half(Format):
    """bfloat16 or float16, rounded stochastically so that changes below its spacing still add up."""

    dtype: torch.dtype

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part("", self.dtype),)

    def decode(self, ops: Ops, *stored: Value) -> Value:
        return _from_word(ops, stored[0] << 16, self.dtype)

    def encode(self, ops: Ops, x: Value, noise: Value) -> tuple[Value, ...]:
        return ((_to_word(ops, x, self.dtype) + top_bits(noise, 16)) >> 16,)


@dataclass(frozen=True)
class HalfState(Half):
    """`Half` that stays clear of its type's trouble: slow denormals in bfloat16, overflow in float16."""

    def encode(self, ops: Ops, x: Value, noise: Value) -> tuple[Value, ...]:
        if self.dtype == torch.bfloat16:
            return super().encode(ops, _flushed(ops, x), noise)
        return super().encode(ops, at_least(ops, at_most(ops, x, _FP16_LARGEST), -_FP16_LARGEST), noise)


@dataclass(frozen=True)
class HalfRoot(HalfState):
    """The square root of a second moment, which would itself underflow float16. Only zero is stored as zero."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part("_root", self.dtype),)

    def decode(self, ops: Ops, *stored: Value) -> Value:
        root = super().decode(ops, *stored)
        return root * root

    def encode(self, ops: Ops, x: Value, noise: Value) -> tuple[Value, ...]:
        (root,) = super().encode(ops, ops.sqrt(x), noise)
        return (ops.where(x > 0.0, at_least(ops, root, 1), root),)


@dataclass(frozen=True)
class Split(Format):
    """A 16-bit weight, rounded to nearest, and the signed rest in 2⁻¹⁶ (int16) or 2⁻⁸ (int8) of its spacing."""

    dtype: torch.dtype
    rest: torch.dtype

    @property
    def stochastic(self) -> bool:  # type: ignore[override]
        return self.rest == torch.int8

    @property
    def parts(self) -> tuple[Part, ...]:
        return Part("", self.dtype), Part("_rest", self.rest)

    def decode(self, ops: Ops, *stored: Value) -> Value:
        weight, rest = stored
        magnitude = weight & 0x7FFF
        # The user may have written the weight since. An old rest would take zero or infinity round to NaN.
        rest = ops.where((magnitude > 0) & (magnitude < _INFINITY[self.dtype]), rest, 0)
        return _from_word(ops, (weight << 16) + (rest << 8 if self.rest == torch.int8 else rest), self.dtype)

    def encode(self, ops: Ops, x: Value, noise: Value) -> tuple[Value, ...]:
        word = _to_word(ops, x, self.dtype)
        if self.rest == torch.int16:
            return (word + 0x8000) >> 16, word
        word = (word + top_bits(noise, 8)) >> 8
        return (word + 0x80) >> 8, word


@dataclass(frozen=True)
class Block(Format):
    """One byte for each element, and the largest magnitude of its block as a bfloat16 scale.

    Magnitudes are rounded stochastically to floats with three bits of mantissa, eight *levels* to an octave. The code
    counts levels up to the scale's, which is the top code; code 0 is zero. The levels do not depend on the scale, so
    an element is not rounded again when its neighbours move.

    A signed code has 127 levels (a range of 2¹⁶) and what lies below them becomes zero. A second moment has 255
    (2³², so 2¹⁶ for its root) and what lies below them becomes the lowest: a zero would blow the update up.
    """

    signed: bool

    @property
    def parts(self) -> tuple[Part, ...]:
        return Part("", torch.int8), Part("_scale", torch.bfloat16, per_block=True)

    @property
    def _top_code(self) -> int:
        return 127 if self.signed else 255

    def decode(self, ops: Ops, *stored: Value) -> Value:
        byte, scale = stored
        code = byte & self._top_code
        bits = ops.where(code > 0, (code + ((scale >> 4) - self._top_code)) << 20, 0)
        return ops.from_bits(bits | (byte & _SIGN) if self.signed else bits)

    def encode(self, ops: Ops, x: Value, noise: Value) -> tuple[Value, ...]:
        bits = ops.to_bits(x)
        magnitude = at_most(ops, bits & _MAGNITUDE, _NAN)
        level = (magnitude + top_bits(noise, 20)) >> 20
        normal = magnitude >= _SMALLEST_NORMAL
        top = ops.block_max(level)
        code = ops.where(normal, at_least(ops, level + (self._top_code - top), 0 if self.signed else 1), 0)
        return code | ((bits >> 24) & 0x80) if self.signed else code, top << 4


def _flushed(ops: Ops, x: Value) -> Value:
    """Zero for a denormal: a moment whose gradient stays zero would end as one, and they are slow on many CPUs."""
    return ops.where((ops.to_bits(x) & _EXPONENT) != 0, x, 0.0)


def _to_word(ops: Ops, x: Value, dtype: torch.dtype) -> Value:
    """The bits of `x` in a 16-bit type, cut towards zero, followed by 16 more bits of mantissa."""
    bits = ops.to_bits(x)
    if dtype == torch.bfloat16:
        # Rounding would carry some NaNs into the sign.
        return ops.where(x != x, _NAN, bits)
    magnitude = bits & _MAGNITUDE
    # Adding the smallest normal number lines a denormal's bits up.
    denormal = ops.to_bits(ops.from_bits(magnitude) + _FP16_NORMAL) - _FP16_NORMAL_BITS
    normal = at_most(ops, magnitude - _FP16_REBIAS, _INFINITY[dtype] << 13)
    word = ops.where(magnitude < _FP16_NORMAL_BITS, denormal, normal) << 3
    return ops.where(x != x, 0x7E00 << 16, word | (bits & _SIGN))


def _from_word(ops: Ops, word: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return ops.from_bits(word)
    magnitude = (word & _MAGNITUDE) >> 3
    denormal = ops.to_bits(ops.from_bits(magnitude + _FP16_NORMAL_BITS) - _FP16_NORMAL)
    normal = ops.where(magnitude < _INFINITY[dtype] << 13, magnitude + _FP16_REBIAS, magnitude | _EXPONENT)
    return ops.from_bits(ops.where(magnitude < _SMALLEST_NORMAL, denormal, normal) | (word & _SIGN))


def natural(dtype: torch.dtype) -> Format:
    """The format of an ordinary tensor of this type."""
    return Half(dtype) if dtype in _INFINITY else Plain(dtype)
