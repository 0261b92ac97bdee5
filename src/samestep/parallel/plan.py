"""The shard plan: which rows of each parameter's weight, gradient and state each worker holds.

A plan is a value, made from names and shapes alone. Strategies, optimizers and checkpoints all read the same one.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from samestep.dividing import Division, chunk_range, divide_rows, worker_range
from samestep.parallel.flat import BUCKET_BYTES, in_buckets
from samestep.tensors import row_count

_WORTH_CUTTING = 4096  # elements for each worker
_SMALLEST_BUCKET = 2**21  # bytes; below this a collective's latency costs more than its memory
_BUCKETS_WANTED = 32


class Axes(NamedTuple):
    """The workers as a grid: `replicate` copies of the model, each spread over `shard` neighbouring ranks."""

    replicate: int
    shard: int


@dataclass(frozen=True)
class Entry:
    """One parameter in a plan."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    owned: tuple[range, ...] | None = None
    """For each position on the shard axis, the rows that it updates. `None` if every worker updates all."""
    weight_is_cut: bool = False
    """Whether a worker holds only the weights that it updates."""

    @property
    def rows(self) -> int:
        return row_count(self.shape)

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def elements(self) -> int:
        return self.rows * self.row_length


@dataclass(frozen=True)
class ShardPlan:
    """Parameters are known by their index in `entries`. A changed plan keeps every earlier decision."""

    axes: Axes
    entries: tuple[Entry, ...] = ()
    accum_dtype: torch.dtype | None = None
    bucket_bytes: int | None = None
    """The user's limit on a bucket, if there is one."""

    def with_parameters(self, entries: Iterable[Entry], *, cut_weights: bool) -> Self:
        """With more parameters: whole on each worker, or cut as FSDP cuts them."""
        positions = range(self.axes.shard)

        def cut(entry: Entry) -> Entry:
            owned = tuple(chunk_range(entry.rows, position, len(positions)) for position in positions)
            return replace(entry, owned=owned, weight_is_cut=True)

        return replace(self, entries=(*self.entries, *(map(cut, entries) if cut_weights else entries)))

    def with_owners(self, divisions: Mapping[int, Division]) -> Self:
        """With the updates of these parameters shared out, so that all workers have about as much to do and hold."""
        workers, entries = self.axes.shard, list(self.entries)
        uneven = {}
        for index, (unit, cost) in divisions.items():
            entry = entries[index]
            if unit == 1 and entry.rows >= workers and entry.elements >= _WORTH_CUTTING * workers:
                owned = tuple(worker_range(entry.rows, position, workers) for position in range(workers))
                entries[index] = replace(entry, owned=owned)
            else:
                uneven[index] = entry.rows, max(entry.rows, 1) if unit == 1 else unit, cost
        for index, ranges in zip(uneven, divide_rows(list(uneven.values()), workers), strict=True):
            entries[index] = replace(entries[index], owned=tuple(ranges))
        return replace(self, entries=tuple(entries))

    def state_rows(self, index: int, rank: int) -> range:
        """The rows that a worker updates. It holds their optimizer state, and gets their reduced gradient."""
        entry = self.entries[index]
        return range(entry.rows) if entry.owned is None else entry.owned[rank % self.axes.shard]

    def weight_rows(self, index: int, rank: int) -> range:
        entry = self.entries[index]
        return self.state_rows(index, rank) if entry.weight_is_cut else range(entry.rows)

    def gradient_dtype(self, index: int) -> torch.dtype:
        dtype = self.entries[index].dtype
        return dtype if self.accum_dtype is None or dtype.is_complex else self.accum_dtype

    def buckets(self, indices: Iterable[int]) -> list[list[int]]:
        """The groups in which these parameters' gradients travel, in the order of a typical backward pass.

        A bucket holds one tensor, or at most 1/32 of the bytes, so that those in flight add little to the memory.
        """
        entries = {index: self.entries[index] for index in sorted(indices, reverse=True)}
        sizes = {index: entry.elements * self.gradient_dtype(index).itemsize for index, entry in entries.items()}
        limit = self.bucket_bytes or min(max(sum(sizes.values()) // _BUCKETS_WANTED, _SMALLEST_BUCKET), BUCKET_BYTES)
        kinds = {index: (entry.device, entry.dtype, entry.owned is None) for index, entry in entries.items()}
        return in_buckets(((index, kinds[index], sizes[index]) for index in entries), limit)
