"""Moves narrow integers in and out of 32-bit registers.

Left to itself LLVM works in the narrow types, which a GPU has to keep converting. It cannot see into assembly. In
Triton's interpreter and on other makers' GPUs these are the plain conversions. Each thread must have a multiple of
four elements.
"""

import torch
import triton
import triton.language as tl

NVIDIA = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)

_COPY = tl.constexpr("mov.b32 $0, $1;")
_STORE = tl.constexpr("st.global.b16 [$1], $2; mov.b32 $0, 0;")
HALVES = "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xFFFF0000; }"
# Each digit of a selector picks a byte, or with 8 added, fills the place with that byte's sign.
BYTES = (
    "{ .reg .b32 four; mov.b32 four, $4; prmt.b32 $0, four, 0, 0x8880; prmt.b32 $1, four, 0, 0x9991; "
    "prmt.b32 $2, four, 0, 0xAAA2; prmt.b32 $3, four, 0, 0xBBB3; }"
)
_HALVES, _BYTES = tl.constexpr(HALVES), tl.constexpr(BYTES)


@triton.jit
def kept_wide(x: tl.tensor) -> tl.tensor:
    """An int32, of which LLVM no longer knows that it is small."""
    if NVIDIA:
        return tl.inline_asm_elementwise(_COPY, "=r,r", [x], tl.int32, True, 1)
    return x


@triton.jit
def from_bytes(x: tl.tensor) -> tl.tensor:
    """int8 as int32."""
    if NVIDIA:
        return tl.inline_asm_elementwise(_BYTES, "=r,=r,=r,=r,r", [x], tl.int32, True, 4)
    return x.to(tl.int32)


@triton.jit
def as_upper_halves(x: tl.tensor) -> tl.tensor:
    """int16 as the upper half of int32."""
    if NVIDIA:
        return tl.inline_asm_elementwise(_HALVES, "=r,=r,r", [x], tl.int32, True, 2)
    return x.to(tl.int32) << 16


@triton.jit
def computed_now(x: tl.tensor) -> tl.tensor:
    """A value that is worked out here, and not later where it is needed, so that what it is made of can be dropped."""
    if NVIDIA:
        return tl.inline_asm_elementwise(_COPY, "=r,r", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth)
    return x


@triton.jit
def store_scales(pointers: tl.tensor, scales: tl.tensor) -> None:
    """Each thread of a block stores its int16 scale. `tl.store` would first pass it to one, through shared memory."""
    if NVIDIA:
        tl.inline_asm_elementwise(_STORE, "=r,l,h", [pointers.to(tl.int64), scales], tl.int32, False, 1)
    else:
        tl.store(pointers, scales)
