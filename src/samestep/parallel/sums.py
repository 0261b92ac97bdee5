"""Sums of gradients: in the order of arrival, or in an order that does not depend on the number of workers."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from samestep.parallel.tree import Tree
from samestep.torch_private import add_each


class Lane(NamedTuple):
    """The gradients that are added over micro-batches as one series. A simple step has one lane."""

    pass_number: int = 0
    call: int = 0
    """Of `backward`, on one micro-batch."""
    arrival: int = 0
    """Within one backward pass. Reentrant checkpointing delivers a shared weight's gradient in several."""


Arrival = tuple[int, Tensor, int]
"""A parameter's index, its gradient, and how many it has had before in that backward pass."""


def mask_of(indices: Iterable[int]) -> int:
    """A set of parameters as the bits of one number, which is how workers tell each other of them."""
    return sum(1 << index for index in indices)


def indices_of(mask: int) -> list[int]:
    return [index for index, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]


class Sums:
    """A sum for each parameter that has had a gradient, by its index. It keeps the tensors that it is given."""

    def __init__(self) -> None:
        self._totals: dict[int, Tensor] = {}

    def indices(self) -> Iterable[int]:
        return self._totals.keys()

    def lanes(self) -> set[Lane]:
        """The lanes that are still apart."""
        return {Lane()} if self._totals else set()

    def add(self, index: int, value: Tensor, lane: Lane, place: int, first: int = 0, size: int = 1) -> None:
        """Adds the gradient of `size` micro-batches from `place` on. Places come in order, and start at `first`."""
        total = self._totals.get(index)
        if total is None:
            self._totals[index] = value
        elif lane.arrival or (total.is_sparse and not value.is_sparse):
            self._totals[index] = value + total  # Autograd may still be reading what it gave earlier in this pass.
        else:
            total.add_(value)

    def add_together(self, arrivals: list[Arrival]) -> list[Arrival]:
        """Adds in one call those that need only be read into a sum of their kind. Returns the others."""
        totals, values, others = [], [], []
        for arrival in arrivals:
            index, value, earlier = arrival
            total = self._totals.get(index)
            if total is None or earlier or total.is_sparse or value.is_sparse or total.dtype != value.dtype:
                others.append(arrival)
            else:
                totals.append(total)
                values.append(value)
        if totals:
            add_each(totals, values)
        return others

    def cut(self, index: int, part_of: Callable[[Tensor], Tensor]) -> None:
        """Keeps only a part of a sum, and goes on adding to that."""
        if index in self._totals:
            self._totals[index] = part_of(self._totals[index])

    def peek(self, index: int) -> Tensor | None:
        """A sum as it stands, if it is one tensor."""
        return self._totals.get(index)

    def take(self, index: int) -> Tensor | None:
        """Removes a sum, and returns it finished."""
        return self._totals.pop(index, None)

    def take_lane(self, index: int, lane: Lane, places: range) -> list[Tensor | None]:
        """Removes a lane that this worker had `places` of, and returns what another needs to go on adding."""
        return [self.take(index)]


class TreeSums(Sums):
    """Adds each lane in a pairwise tree over the micro-batches' places, and then the lanes in order."""

    def __init__(self) -> None:
        self._trees: dict[int, dict[Lane, Tree[Tensor | None]]] = {}

    def indices(self) -> Iterable[int]:
        return self._trees.keys()

    def lanes(self) -> set[Lane]:
        return {lane for trees in self._trees.values() for lane in trees}

    def add(self, index: int, value: Tensor, lane: Lane, place: int, first: int = 0, size: int = 1) -> None:
        trees = self._trees.setdefault(index, {})
        if lane not in trees:
            trees[lane] = Tree(_add, first)
        trees[lane].pad(place, _nothing)
        trees[lane].push(value.to_dense() if value.is_sparse else value, size)

    def add_together(self, arrivals: list[Arrival]) -> list[Arrival]:
        return arrivals

    def cut(self, index: int, part_of: Callable[[Tensor], Tensor]) -> None:
        for tree in self._trees.get(index, {}).values():
            tree.values = [None if value is None else part_of(value) for value in tree.values]

    def peek(self, index: int) -> Tensor | None:
        values = [value for tree in self._trees.get(index, {}).values() for value in tree.values if value is not None]
        return values[0] if len(values) == 1 else None

    def take(self, index: int) -> Tensor | None:
        trees = self._trees.pop(index, {})
        return functools.reduce(_add, (trees[lane].root() for lane in sorted(trees)), None)

    def take_lane(self, index: int, lane: Lane, places: range) -> list[Tensor | None]:
        trees = self._trees.get(index, {})
        tree = trees.pop(lane, None) or Tree(_add, places.start)
        if not trees:
            self._trees.pop(index, None)
        tree.pad(places.stop, _nothing)
        return tree.values


def _nothing() -> None:
    return None


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None or right is None:
        return right if left is None else left
    return left.add_(right)
