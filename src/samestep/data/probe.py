"""Finds out whether workers' map-style datasets give the same samples, where what they hold leaves that open.

Each worker fetches the same few samples under the same seeds. It fetches from a copy, and puts all generators back, so
the run goes on as if it had not looked.
"""

import copy
import io
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from samestep.data.holdings import Holdings, generators_in_reach, mentions, state_of
from samestep.data.seeds import Generators, seed_host
from samestep.data.sketches import attributes, part_sketches, spread
from samestep.reporting import warn, workers_named
from samestep.workers import Workers

_SAMPLES = 8
_REPEATS = 3  # Of each fetch, to find the parts of a sample that are random whatever the seeds.
_MOST_BYTES = 2**20  # Larger arrays are shared with the copy.


@dataclass(frozen=True)
class Probe:
    """One worker's look at its dataset."""

    holdings: Holdings
    parts: list[tuple[int, ...] | None]
    """For each part of a sample, its sketch in each sample, or `None` if it is random. Empty if a fetch failed."""

    def differs_from(self, other: "Probe") -> bool:
        if self.holdings.length != other.holdings.length:
            return True
        pairs = [(own, theirs) for own, theirs in zip(self.parts, other.parts, strict=False) if own and theirs]
        # A part that is the same in all samples says where it was fetched, as a rank does, if anything.
        varying = [(own, theirs) for own, theirs in pairs if len(set(own)) > 1 or len(set(theirs)) > 1]
        if any(own != theirs for own, theirs in varying or pairs):
            return True
        return not self._is_whole() and bool(self.holdings.changed_tables(other.holdings.tables))

    def matches(self, other: "Probe") -> bool:
        """Whether the two are known to be the same dataset, which is more than not to differ."""
        if self.differs_from(other):
            return False
        return self.holdings == other.holdings or (self._is_whole() and other._is_whole())

    def _is_whole(self) -> bool:
        return bool(self.parts) and None not in self.parts


def probe_all(dataset: Any, holdings: Holdings, workers: Workers, call: str) -> list[Probe]:
    """Every worker's probe, by rank."""
    parts: list[tuple[int, ...] | None] = []
    # A dataset may need its loader process, or keys that are no numbers. Then what it holds must do.
    with suppress(Exception), Generators(0, workers.devices).borrowed():
        parts = _fetch(dataset, holdings.length or 0)
    return workers.exchange(call, Probe(holdings, parts))


def warn_if_datasets_differ(dataset: Any, everyone: list[Holdings], workers: Workers, name: str) -> None:
    """For a loader that gives each worker a part of one dataset. All workers call it together."""
    if len({each.length for each in everyone}) > 1:
        difference = f"the workers' datasets have the lengths {[each.length for each in everyone]}"
    else:
        suspect = any(each != everyone[0] for each in everyone) or mentions(dataset, "rank")
        if not any(workers.exchange("engine.prepare_data_loader", suspect)):
            return
        probes = probe_all(dataset, everyone[workers.rank], workers, "engine.prepare_data_loader")
        others = [rank for rank, probe in enumerate(probes) if probe.differs_from(probes[0])]
        if not others:
            return
        difference = f"the dataset of {workers_named(others)} has other samples than worker 0's at the same indices"
    warn(
        f"in loader {name!r}, {difference}. Each worker reads only a part of its own, so samples would be lost or "
        "repeated: build the same dataset on all (sort lists of files, and neither split nor seed by rank), or, if "
        "each has its own data on purpose, pass shard=False and use no DistributedSampler"
    )


def _fetch(dataset: Any, length: int) -> list[tuple[int, ...] | None]:
    stand_in, generators = _copy(dataset, {}), generators_in_reach(dataset)

    def fetch(index: int) -> list[int]:
        seed_host(index)
        with ExitStack() as stack:
            for generator in generators:
                stack.enter_context(_seeded(generator))
            batched = getattr(stand_in, "__getitems__", None)
            return part_sketches(batched([index]) if batched else stand_in[index], pixels=True)

    rounds = [list(zip(*map(fetch, spread(range(length), _SAMPLES)), strict=False)) for _ in range(_REPEATS)]
    return [part[0] if len(set(part)) == 1 else None for part in zip(*rounds, strict=False)]


@contextmanager
def _seeded(generator: Any) -> Iterator[None]:
    before = state_of(generator)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(0)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(0).state
    else:
        generator.seed(0)
    try:
        yield
    finally:
        if isinstance(generator, random.Random):
            generator.setstate(before)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = before
        else:
            generator.set_state(before)


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """A copy whose counters, logs and caches are its own. It shares the bulk of the data, and the generators."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Iterator | io.IOBase) or hasattr(type(value), "__del__") or len(copies) > 10_000:
        raise TypeError("a fetch might consume this, or a copy of it close what the original needs")
    if isinstance(value, torch.Tensor | np.ndarray):
        return copy.deepcopy(value) if _bytes_behind(value) <= _MOST_BYTES else value
    if isinstance(value, list | dict | set | deque):
        result = copies[id(value)] = copy.copy(value)
        if isinstance(value, list | dict) and len(value) <= 64:
            for key in range(len(value)) if isinstance(value, list) else value:
                result[key] = _copy(value[key], copies)  # type: ignore[index]
        return result
    if type(value) is tuple and len(value) <= 64:
        return tuple(_copy(item, copies) for item in value)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copy(value.__self__, copies))
    stored = attributes(value)
    if not stored or isinstance(value, FunctionType | random.Random) or type(value).__module__ == "logging":
        return value
    try:
        result = copies[id(value)] = object.__new__(type(value))
    except TypeError:  # Part of it is written in C.
        return value
    for name, item in stored.items():
        object.__setattr__(result, name, _copy(item, copies))
    return result


def _bytes_behind(array: torch.Tensor | np.ndarray) -> int:
    return array.untyped_storage().nbytes() if isinstance(array, torch.Tensor) else array.nbytes
