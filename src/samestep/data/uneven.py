"""Keeps workers in step when each reads batches of its own (`shard=False`) and some run out early.

Its message for each batch also shows whether the batches really are each worker's own.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from samestep.data.share import Cutter, Place, Share
from samestep.workers import Workers
from samestep.workers.metrics import BatchCheck

NEXT_BATCH = "a loader's next batch"
_ENOUGH_ROWS = 4  # different ones in the same order, for two workers' samples not to be the same by chance


class Status(NamedTuple):
    """What a worker tells the others of its next batch."""

    micro_batches: int
    samples: int
    ended: bool
    read: int | None
    """A sketch of its samples so far, which at their end ignores the order; `None` while they would prove nothing."""


class Reading:
    """Sums up the samples that this worker has read in an epoch."""

    def __init__(self) -> None:
        self._different: set[int] = set()
        self._count = self._in_order = self._in_any_order = 0

    def add(self, rows: tuple[int, ...], ended: bool) -> int | None:
        self._different.update(rows)
        self._count += len(rows)
        self._in_order, self._in_any_order = hash((self._in_order, *rows)), self._in_any_order + sum(rows)
        # Sketches that are mostly alike may show no more of the samples than their labels.
        telling = len(self._different) >= max(2 if ended else _ENOUGH_ROWS, self._count / 2)
        if not rows or not telling:
            return None
        return self._in_any_order if ended else self._in_order


def _pairs_that_read_alike(everyone: list[Status]) -> Iterator[tuple[int, int]]:
    first_with: dict[int, int] = {}
    for rank, status in enumerate(everyone):
        if status.read is not None and (first := first_with.setdefault(status.read, rank)) != rank:
            yield first, rank


def aligned(
    own: Iterator[tuple[Share, Place]],
    start: Place,
    workers: Workers,
    cutter: Cutter,
    same_dataset: Callable[[int, int], bool],
) -> Iterator[tuple[Share, Place]]:
    """Each worker's own shares as parts of common steps, until the last worker runs out.

    All workers call `same_dataset` together, with two ranks that have read the same rows.
    """
    reading, repeated = Reading(), False
    place = start
    spare: list[Any] = []
    first = True
    while not place.ended or first:
        # A worker that has run out no longer has a batch to recognise its sampler's order by.
        nothing = Share([], [], [0], 0, 0, []), place._replace(ended=True, fingerprint=None, due=None)
        share, after = next(own, nothing)
        read = reading.add(share.trace.rows, after.ended)
        everyone = workers.exchange(NEXT_BATCH, Status(len(share.sizes), share.samples, after.ended, read))
        counts = [status.micro_batches for status in everyone]
        if not any(counts):
            return
        spare = share.micro_batches[:1] or spare
        if cutter.fills and first and not all(counts):
            lent = workers.broadcast(NEXT_BATCH, spare, source=counts.index(max(counts)))
            spare = spare or lent
        first = False
        repeated = repeated or any(same_dataset(*pair) for pair in _pairs_that_read_alike(everyone))
        place = after._replace(batches=place.batches + 1, ended=all(status.ended for status in everyone))
        samples, check = sum(status.samples for status in everyone), BatchCheck(repeated=repeated).pack()
        common = share._replace(counts=counts, samples=samples, fingerprint=check, lockstep=cutter.lockstep)
        yield common._replace(filler=spare if cutter.fills else []), place
