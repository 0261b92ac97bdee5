"""Keeps workers in step when each reads batches of its own (`shard=False`) and some run out early."""

from collections.abc import Iterator
from typing import Any

from samestep.data.share import Place, Share
from samestep.workers import Workers


def aligned(
    own: Iterator[tuple[Share, Place]], start: Place, workers: Workers, fills: bool
) -> Iterator[tuple[Share, Place]]:
    """Each worker's own shares as parts of common steps, until the last worker runs out."""
    place = start
    spare: list[Any] = []
    first = True
    while not place.ended or first:
        # A worker that has run out no longer has a batch to recognise its sampler's order by.
        share, after = next(own, (Share([], [], [0], 0, 0, []), place._replace(ended=True, fingerprint=None)))
        rows = workers.exchange("a loader's next batch", [len(share.sizes), share.samples, after.ended])
        counts, samples, ended = ([int(number) for number in column] for column in zip(*rows, strict=True))
        if not any(counts):
            return
        spare = share.micro_batches[:1] or spare
        if fills and first and not all(counts):
            lent = workers.broadcast("a loader's next batch", spare, source=counts.index(max(counts)))
            spare = spare or lent
        first = False
        place = after._replace(batches=place.batches + 1, ended=all(ended))
        yield Share(share.micro_batches, share.sizes, counts, sum(samples), 0, spare if fills else []), place
