"""What `engine.log` was given in one step, and how all workers' entries become one value for each name."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from samestep.scalars import Scalar, is_capturing

Sums = dict[str, tuple[int, list[float], list[float]]]
"""One worker's entries by name: their kind, their weighted values, and their weights."""

# Where a name has entries of several kinds, only those of the highest count.
_DISCARDED, _MEAN, _VALUE = range(3)


class Entry(NamedTuple):
    name: str
    kind: int
    value: Scalar
    weight: Scalar


class Logbook:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._applied = 0  # how many came before the latest update

    def add(self, values: Mapping[str, Scalar], weight: Scalar | None) -> None:
        """Without a weight, each is its name's value for the whole step."""
        kind, weight = (_VALUE, 1.0) if weight is None else (_MEAN, weight)
        self.entries += [Entry(name, kind, value, weight) for name, value in values.items()]

    def has(self, name: str) -> bool:
        return any(entry.name == name for entry in self.entries)

    def note_update(self) -> None:
        self._applied = len(self.entries)

    def discard(self) -> None:
        """The means since the latest update give way to those of the pass that is run in their place, if it logs."""
        recent = self.entries[self._applied :]
        self.entries[self._applied :] = [e._replace(kind=_DISCARDED) if e.kind == _MEAN else e for e in recent]


def checked(values: Any, weight: Any, number: Callable[[Scalar], Scalar]) -> tuple[dict[str, Scalar], Scalar | None]:
    """The arguments of `engine.log`, brought by `number` to where a step's numbers are kept."""

    def kept(value: Any, what: str) -> Scalar:
        if hasattr(value, "shape") and math.prod(value.shape) == 1:
            is_real_tensor = isinstance(value, torch.Tensor) and not value.is_complex()
            value = number(value) if is_real_tensor else value.item()
            if isinstance(value, torch.Tensor):
                return value.clone()  # The script may change its own before this one is read.
        if type(value) is not float and not isinstance(value, Real):
            given = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise TypeError(f"engine.log needs one real number for {what}, and got {given}: log its mean, say")
        return float(value)

    if is_capturing():
        raise RuntimeError("engine.log cannot be captured in a CUDA graph: log its outputs after each replay")
    if not isinstance(values, Mapping):
        raise TypeError(
            f"engine.log needs a dict, as in engine.log({{'accuracy': 0.9}}), not a {type(values).__name__}"
        )
    for name in values:
        if not isinstance(name, str) or not name:
            raise TypeError(f"engine.log needs names that are strings and not empty, and got {name!r}")
    weight = None if weight is None else kept(weight, "weight")
    if isinstance(weight, float) and not 0 <= weight < math.inf:
        raise ValueError(f"weight={weight!r} must be 0 or more: the count of items that the values average")
    return {str(name): kept(value, repr(name)) for name, value in values.items()}, weight


def sums_of(entries: Iterable[Entry], read: Callable[[Scalar], float]) -> Sums:
    sums: Sums = {}
    for name, kind, value, weight in entries:
        if name not in sums or kind > sums[name][0] or kind == _VALUE:
            sums[name] = kind, [], []
        known_kind, terms, weights = sums[name]
        if kind == known_kind and (count := read(weight)):  # A mean of nothing may be NaN.
            terms.append(read(value) * count)
            weights.append(count)
    return sums


def merged(everyone: Sequence[Sums]) -> tuple[dict[str, float], list[str]]:
    """The step's values, and the names for which workers gave different ones. Of those, the first worker's counts."""
    values, disputed = {}, []
    for name in sorted({name for sums in everyone for name in sums}):
        given = [sums[name] for sums in everyone if name in sums]
        highest = max(kind for kind, _, _ in given)
        terms = [term for kind, own, _ in given if kind == highest for term in own]
        weights = [weight for kind, _, own in given if kind == highest for weight in own]
        if highest == _VALUE:
            values[name] = terms[0]
            disputed += [name] if len(set(map(repr, terms))) > 1 else []
        else:
            values[name] = _exact_sum(terms) / total if (total := _exact_sum(weights)) else math.nan
    return values, disputed


def plain_values(sums: Sums) -> dict[str, float]:
    """Those of one worker's that need no other's."""
    return {name: terms[0] for name, (kind, terms, _) in sums.items() if kind == _VALUE}


def _exact_sum(numbers: list[float]) -> float:
    """It rounds once, so no order of the workers changes it."""
    try:
        return math.fsum(numbers)
    except (ValueError, OverflowError):
        return sum(sorted(numbers))
