"""A kernel is a rule with a format for each of its operands. This is all of its arithmetic, for any back end."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from samestep.kernels.formats import Format, Part
from samestep.kernels.ops import Ops, Value, top_bits
from samestep.kernels.rules import Rule

Numbers = Mapping[str, float | Tensor]
"""A rule's hyperparameters, and three more: gradients are multiplied by `factor / scale`, and `salt` sets apart the
random rounding of several calls within one step."""


class Extent(NamedTuple):
    """What a kernel must know of one tensor, beside its addresses."""

    length: int
    row: int
    """Blocks start anew every `row` elements. It is the whole length wherever that gives the same blocks."""
    start: int
    """The index of its first element in the whole parameter, of which it may be a shard."""
    seed: int
    """The parameter's index in its optimizer."""


@dataclass(frozen=True)
class Kernel:
    rule: Rule
    operands: tuple[tuple[str, Format], ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.rule, self.operands))

    @cached_property
    def columns(self) -> tuple[Part, ...]:
        """Its tensors, in order. The step count, a 0-d float64, follows unless the rule is stateless."""
        return tuple(part for _, format in self.operands for part in format.parts)

    @cached_property
    def blocked(self) -> bool:
        return any(part.per_block for part in self.columns)

    def compute(self, ops: Ops, h: Any, stored: Sequence[Value], seed: Value) -> tuple[dict[int, Value], list[Value]]:
        """What to store, by column, and the values whose squares are summed.

        `seed` is the parameter's index in its optimizer.
        """
        values, first_column, column = {}, {}, 0
        for name, format in self.operands:
            first_column[name], column = column, column + len(format.parts)
            values[name] = format.decode(ops, *stored[first_column[name] : column])
        results = self.rule.formula(ops, h, values)

        written = [(name, format) for name, format in self.operands if name in results]
        noises: Iterator[Value] = iter(())
        if any(format.stochastic for _, format in written):
            noises = _noises(ops, seed, 0 if self.rule.stateless else ops.to_int(h.step), ops.to_int(h.salt))
        stores: dict[int, Value] = {}
        for name, format in written:
            noise = next(noises) if format.stochastic else None
            stores.update(enumerate(format.encode(ops, results[name], noise), first_column[name]))
        return stores, [results[name] for name in self.rule.sums]


def proceeds(scale: Value, factor: Value) -> Value:
    """Whether a step is taken. A NaN fails every comparison."""
    return (scale != 0) & (scale > -math.inf) & (scale < math.inf) & (factor > -math.inf) & (factor < math.inf)


def _noises(ops: Ops, seed: Value, step: Value, salt: Value) -> Iterator[Value]:
    """For each operand that is rounded, an int32 for each element, whose high bits are random.

    It is a line over the elements' indices, whose start and slope are hashed anew for each step, and so costs one
    addition. An element's draws are uniform, and independent from step to step. Any two elements' are independent of
    each other, which is all that the variance of a sum of rounding errors depends on. The operands of one element share
    its draw: each is still rounded without bias, and two moments that err the same way keep their ratio better.
    """
    key = _hash(_hash(_hash(seed) + step) + salt)
    return itertools.repeat(ops.ramp(_hash(key), _hash(_hash(key + 1)) | 1))


def _hash(x: Value) -> Value:
    """A bijection of int32 in which each bit of the input sways the high bits: MurmurHash3's finaliser."""
    x = (x ^ top_bits(x, 16)) * (0x85EBCA6B - (1 << 32))
    return (x ^ top_bits(x, 19)) * (0xC2B2AE35 - (1 << 32))
