"""How Shampoo cuts a parameter into blocks, and what it keeps for each."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.optim.tools.module import OptimizerModule

_FIXED = "(soap and max_preconditioner_dim cannot change during a run)"


class Block(NamedTuple):
    """A box of a parameter whose small dimensions have been merged."""

    name: str
    """The indices of its first element, such as "1024,0". It is the same however rows are shared out."""
    slices: tuple[slice, ...]
    """Its place in the rows that this worker holds."""
    sides: tuple[int, ...]


class Layout(NamedTuple):
    """The rows of a parameter that this worker holds, as blocks."""

    shape: tuple[int, ...]
    blocks: tuple[Block, ...]


def merged_shape(shape: tuple[int, ...], limit: int) -> tuple[int, ...]:
    """Neighbouring dimensions multiplied together for as long as they stay within the limit."""
    merged = [1]
    for side in shape:
        if merged[-1] == 1 or side == 1 or merged[-1] * side <= limit:
            merged[-1] *= side
        else:
            merged.append(side)
    return tuple(merged)


@lru_cache(maxsize=4096)
def layout(shape: tuple[int, ...], limit: int, rows: range | None = None) -> Layout:
    """Blocks with no side over the limit. `rows` are all rows, or start at a multiple of the limit."""
    merged, first = merged_shape(shape, limit), 0
    if rows is not None and shape and len(rows) < shape[0]:
        merged, first = (len(rows), *merged[1:]), rows.start
    blocks = []
    for corner in product(*(range(0, side, limit) for side in merged)):
        sides = tuple(min(limit, side - start) for start, side in zip(corner, merged, strict=True))
        slices = tuple(slice(start, start + side) for start, side in zip(corner, sides, strict=True))
        blocks.append(Block(",".join(map(str, (first + corner[0], *corner[1:]))), slices, sides))
    return Layout(merged, tuple(blocks))


class KroneckerFactors(OptimizerModule):
    """One block's preconditioner, with two square matrices for each of its sides.

    `factors` are averages of the gradient's product with itself over all other sides: GGᵀ and GᵀG for a matrix. Only
    their lower triangles are current. With them go their `inverse_roots`, or for SOAP their `eigenvectors`.
    """

    def __init__(self, sides: tuple[int, ...], like: Tensor, soap: bool) -> None:
        self.factors = [like.new_zeros(side, side) for side in sides]
        identities = [torch.eye(side, dtype=like.dtype, device=like.device) for side in sides]
        self.inverse_roots, self.eigenvectors = ([], identities) if soap else (identities, [])

    @property
    def transforms(self) -> list[Tensor]:
        return self.inverse_roots or self.eigenvectors

    def suits(self, sides: tuple[int, ...], like: Tensor, soap: bool) -> bool:
        found = [(len(factor), factor.dtype, factor.device) for factor in self.factors]
        return found == [(side, like.dtype, like.device) for side in sides] and bool(self.eigenvectors) == soap


def conformed(stored: Any, blocks: tuple[Block, ...], like: Tensor, soap: bool) -> dict[str, KroneckerFactors]:
    """Modules for these blocks: those that are stored, new ones loaded from what is stored, or with `None` fresh."""
    if stored is None:
        return {name: KroneckerFactors(sides, like, soap) for name, _, sides in blocks}
    modules = {}
    for name, _, sides in blocks:
        if not isinstance(stored, Mapping) or name not in stored:
            raise ValueError(f"it has no block at [{name}] {_FIXED}")
        old = stored[name]
        if isinstance(old, KroneckerFactors) and old.suits(sides, like, soap):
            modules[name] = old
            continue
        modules[name] = KroneckerFactors(sides, like, soap)
        try:
            modules[name].load_state_dict(old.state_dict() if isinstance(old, KroneckerFactors) else old)
        except (KeyError, ValueError) as error:
            raise ValueError(f"in the block at [{name}], {error.args[0]} {_FIXED}") from None
    return modules
