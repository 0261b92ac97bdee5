"""Correctly rounded roots and quotients without branches, for kernels that are bound by arithmetic.

NVIDIA's assembler turns `sqrt.rn` and `div.rn` into a short refinement of the hardware's estimate, and a branch to a
routine for numbers so small or large that the refinement would underflow or overflow. The branches cost more than the
arithmetic. Here the same refinements stand alone. The caller *watches* their arguments, and unless all are in `RANGE`
it discards the results and uses the ordinary operations.
"""

import numpy as np
import triton
import triton.language as tl

from samestep.kernels.gpu_packing import NVIDIA, computed_now

RANGE = (2.0**-100, 2.0**24)
"""Of a root's argument, a numerator's magnitude and a denominator, both ends excluded. The first two may also be 0."""
_LOWEST, _HIGHEST = (tl.constexpr(int(np.float32(end).view(np.int32))) for end in RANGE)

ROOT = """{
.reg .f32 estimate, root, half, rest;
add.rn.f32 estimate, $1, 0f00800000;
rsqrt.approx.ftz.f32 estimate, estimate;
mul.rn.f32 root, $1, estimate;
mul.rn.f32 half, estimate, 0f3F000000;
neg.f32 rest, root;
fma.rn.f32 rest, rest, root, $1;
fma.rn.f32 $0, rest, half, root;
}"""
"""Adding the smallest normal number keeps the estimate for 0 finite, and changes no other number in range."""

QUOTIENT = """{
.reg .f32 estimate, negated, error, quotient, excess;
rcp.approx.ftz.f32 estimate, $2;
neg.f32 negated, $2;
fma.rn.f32 error, negated, estimate, 0f3F800000;
fma.rn.f32 estimate, estimate, error, estimate;
mul.rn.f32 quotient, $1, estimate;
neg.f32 negated, $1;
fma.rn.f32 excess, $2, quotient, negated;
neg.f32 negated, estimate;
fma.rn.f32 $0, negated, excess, quotient;
}"""
"""The signs are so placed that a numerator of -0 gives -0."""

_ROOT, _QUOTIENT = tl.constexpr(ROOT), tl.constexpr(QUOTIENT)


@triton.jit
def quick_root(x: tl.tensor) -> tl.tensor:
    if NVIDIA:
        return tl.inline_asm_elementwise(_ROOT, "=f,f", [x], tl.float32, True, 1)
    return tl.sqrt_rn(x)


@triton.jit
def quick_quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if NVIDIA:
        return tl.inline_asm_elementwise(_QUOTIENT, "=f,f,f", [a, b], tl.float32, True, 1)
    return tl.div_rn(a, b)


@triton.jit
def watch_root(least: tl.tensor, most: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes an argument into the unsigned extremes so far. Subtracting 1 takes zero round to the top."""
    bits = x.to(tl.uint32, bitcast=True)
    return computed_now(tl.minimum(least, bits - 1)), computed_now(tl.maximum(most, bits))


@triton.jit
def watch_quotient(least: tl.tensor, most: tl.tensor, a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    magnitude, bits = a.to(tl.uint32, bitcast=True) & 0x7FFFFFFF, b.to(tl.uint32, bitcast=True)
    least, most = tl.minimum(tl.minimum(least, magnitude - 1), bits), tl.maximum(tl.maximum(most, magnitude), bits)
    return computed_now(least), computed_now(most)


@triton.jit
def all_in_range(least: tl.tensor, most: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Each thread, which has `width` adjacent elements, decides for its own before they compare notes."""
    by_thread: tl.constexpr = (least.shape[0], least.shape[1] // width, width)
    strays = (tl.min(least.reshape(by_thread), 2) < _LOWEST) | (tl.max(most.reshape(by_thread), 2) >= _HIGHEST)
    return tl.max(strays.to(tl.int32)) == 0
