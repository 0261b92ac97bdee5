"""Cuts a global batch into micro-batches and hands them to workers. Index arithmetic only."""

from collections.abc import Sequence
from typing import NamedTuple

from samestep.dividing import worker_range


class Cut(NamedTuple):
    """Which samples make one micro-batch: these, of that one of the user's batches in the step."""

    part: int
    start: int
    stop: int


def cut_global(samples: int, micro_batch_size: int | None, world_size: int) -> list[list[Cut]]:
    """Each worker's micro-batches of one global batch. With a `micro_batch_size`, the cuts ignore `world_size`."""
    if micro_batch_size is None:
        shares = (worker_range(samples, rank, world_size) for rank in range(world_size))
        return [[Cut(0, share.start, share.stop)] if share else [] for share in shares]
    cuts = _cuts_of(0, samples, micro_batch_size)
    runs = (worker_range(len(cuts), rank, world_size) for rank in range(world_size))
    return [cuts[run.start : run.stop] for run in runs]


def cut_per_worker(parts: Sequence[int], micro_batch_size: int | None, world_size: int) -> list[list[Cut]]:
    """Each worker's micro-batches when the worker of rank r is due part r, of `parts[r]` samples."""
    owned = [_cuts_of(part, samples, micro_batch_size or samples) for part, samples in enumerate(parts)]
    return owned + [[] for _ in range(world_size - len(parts))]


def _cuts_of(part: int, samples: int, size: int) -> list[Cut]:
    return [Cut(part, start, min(start + size, samples)) for start in range(0, samples, size or 1)]
