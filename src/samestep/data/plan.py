"""Cuts a global batch into micro-batches and hands them to workers. Index arithmetic only."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from samestep.dividing import worker_range


class Cut(NamedTuple):
    """Which samples make one micro-batch: these, of that one of the user's batches in the step."""

    part: int
    start: int
    stop: int


def cut_global(samples: int, micro_batch_size: int | None, world_size: int, multiple_of: int = 1) -> list[list[Cut]]:
    """Each worker's micro-batches of one global batch. With a `micro_batch_size`, the cuts ignore `world_size`."""
    if micro_batch_size is None:
        groups = max(samples // multiple_of, min(samples, 1))
        shares = (worker_range(groups, rank, world_size) for rank in range(world_size))
        cuts = _cuts_at(0, [share.start * multiple_of for share in shares if share], samples)
    else:
        cuts = _cuts_of(0, samples, micro_batch_size, multiple_of)
    runs = (worker_range(len(cuts), rank, world_size) for rank in range(world_size))
    return [cuts[run.start : run.stop] for run in runs]


def cut_per_worker(
    parts: Sequence[int], micro_batch_size: int | None, world_size: int, multiple_of: int = 1
) -> list[list[Cut]]:
    """Each worker's micro-batches when the worker of rank r is due part r, of `parts[r]` samples."""
    owned = [_cuts_of(part, samples, micro_batch_size or samples, multiple_of) for part, samples in enumerate(parts)]
    return owned + [[] for _ in range(world_size - len(parts))]


def cut_like(samples: int, pieces: Sequence[Sequence[int]], multiple_of: int = 1) -> list[list[Cut]]:
    """Cuts a batch as another was cut, into each worker's `pieces`: as many, and as near to in proportion as can be.

    With too few samples for that, no worker gets any.
    """
    sizes, groups = [size for own in pieces for size in own], samples // multiple_of
    if groups < len(sizes):
        return [[] for _ in pieces]
    starts, total = [0], sum(sizes)
    for place, before in enumerate(accumulate(sizes[:-1]), 1):
        nearest = (2 * before * groups + total) // (2 * total)
        starts.append(min(max(nearest, starts[-1] + 1), groups - (len(sizes) - place)))
    cuts = iter(_cuts_at(0, [start * multiple_of for start in starts], samples))
    return [[next(cuts) for _ in own] for own in pieces]


def _cuts_of(part: int, samples: int, size: int, multiple_of: int) -> list[Cut]:
    starts = list(range(0, samples, size or 1))
    if len(starts) > 1 and samples - starts[-1] < multiple_of:
        # Too small a rest takes samples from the piece before it: all of them, if that has none to spare.
        starts[-1:] = [starts[-1] - multiple_of] if size > multiple_of else []
    return _cuts_at(part, starts, samples)


def _cuts_at(part: int, starts: list[int], samples: int) -> list[Cut]:
    return [Cut(part, start, stop) for start, stop in pairwise([*starts, samples])]
