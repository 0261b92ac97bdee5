"""Cuts a global batch into micro-batches and hands them to workers. Index arithmetic only."""

from collections.abc import Sequence
from typing import NamedTuple

from samestep.workers.group import worker_range


class Piece(NamedTuple):
    """One micro-batch: these samples of that part of the global batch."""

    part: int
    start: int
    stop: int


def cut_global(samples: int, micro_batch_size: int | None, world_size: int) -> list[list[Piece]]:
    """Each worker's micro-batches of one global batch. With a `micro_batch_size`, the cuts ignore `world_size`."""
    if micro_batch_size is None:
        shares = (worker_range(samples, rank, world_size) for rank in range(world_size))
        return [[Piece(0, share.start, share.stop)] if share else [] for share in shares]
    pieces = _cut(0, samples, micro_batch_size)
    runs = (worker_range(len(pieces), rank, world_size) for rank in range(world_size))
    return [pieces[run.start : run.stop] for run in runs]


def cut_per_worker(parts: Sequence[int], micro_batch_size: int | None, world_size: int) -> list[list[Piece]]:
    """Each worker's micro-batches when the worker of rank r is due part r, of `parts[r]` samples."""
    owned = [_cut(part, samples, micro_batch_size or samples) for part, samples in enumerate(parts)]
    return owned + [[] for _ in range(world_size - len(parts))]


def _cut(part: int, samples: int, size: int) -> list[Piece]:
    return [Piece(part, start, min(start + size, samples)) for start in range(0, samples, size or 1)]
