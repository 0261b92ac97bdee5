"""The few operations, beside Python's operators, in which every rule and format is written.

The same code runs on torch tensors (`reference`) and on symbols (`graph`), from which the compiled kernels are made.
A value is float32 or int32 for each element, or float64 for each tensor (a hyperparameter, the step count); the last
is rounded to float32 where it meets an element. Integers wrap round, and `>>` keeps the sign.
"""

from typing import Any, Protocol

Value = Any


class Ops(Protocol):
    def sqrt(self, x: Value) -> Value:
        """The correctly rounded square root."""

    def where(self, condition: Value, x: Value, y: Value) -> Value:
        """`x` or `y`, of which one at most may be a Python number."""

    def to_bits(self, x: Value) -> Value:
        """The int32 with the bits of this float32."""

    def from_bits(self, x: Value) -> Value:
        """The float32 with the bits of this int32."""

    def to_int(self, x: Value) -> Value:
        """The low 32 bits of a whole float64."""

    def block_max(self, x: Value) -> Value:
        """The largest of a block's integers, none of which is negative."""


def at_least(ops: Ops, x: Value, floor: Value) -> Value:
    """The larger of the two. A NaN in `x` stays."""
    return ops.where(x < floor, floor, x)


def at_most(ops: Ops, x: Value, ceiling: Value) -> Value:
    """The smaller of the two. A NaN in `x` stays."""
    return ops.where(x > ceiling, ceiling, x)


def top_bits(x: Value, count: int) -> Value:
    """The highest bits of an int32, as a number that is not negative."""
    return (x >> (32 - count)) & ((1 << count) - 1)
