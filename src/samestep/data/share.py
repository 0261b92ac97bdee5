"""One worker's part of one step: what a loader process makes, and what the engine needs to know of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from samestep.data.plan import Piece, cut_global, cut_per_worker
from samestep.data.seeds import seed_at, seed_host

# Where each worker's batches are its own, no worker knows its places while it loads: each counts from its own base.
_PLACES_PER_WORKER = 1024


class Share(NamedTuple):
    """This worker's micro-batches of a global batch. A named tuple, because `pin_memory` looks inside those."""

    micro_batches: list[Any]
    sizes: list[int]
    counts: list[int]  # of every worker's micro-batches
    samples: int  # in the global batch
    fingerprint: int  # of the global batch, for workers to compare
    filler: list[Any]  # one micro-batch to repeat, if this worker has none and must run the loop's body


@dataclass(slots=True, eq=False)
class MicroBatch:
    """What the engine knows of the micro-batch that the loop's body is working on."""

    share: Share
    size: int
    place: int  # in the global batch
    is_filler: bool
    is_last: bool  # of this worker's
    is_open: bool = True  # until a plain loop has moved on


class Place(NamedTuple):
    """How far a loader has got, in global batches."""

    epoch: int = 0
    batches: int = 0
    ended: bool = False
    fingerprint: int | None = None  # of the latest batch, to tell whether the sampler repeats itself on a resume
    stream: dict[str, Any] | None = None  # a StatefulDataLoader's state


@dataclass(frozen=True)
class Cutter:
    """How one worker takes its share. It travels to loader processes."""

    rank: int
    world_size: int
    micro_batch_size: int | None
    shard: bool
    per_worker: bool
    drop_last: bool
    fills: bool

    @property
    def parts(self) -> int:
        """How many of the user's batches make one step."""
        return self.world_size if self.per_worker and self.shard else 1

    def group(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        """The user's batches, step by step."""
        batches = iter(batches)
        while (parts := list(islice(batches, self.parts))) and (len(parts) == self.parts or not self.drop_last):
            yield parts

    def take(self, parts: Sequence[Any], load: Callable[[Any], Any], seed: int, fingerprint: int) -> Share:
        """Calls `load` on this worker's slices of `parts`, each under the seed of its place."""
        sizes = [len(part) for part in parts]
        if not self.shard:
            plan, rank = cut_global(sizes[0], self.micro_batch_size, 1), 0
        elif self.per_worker:
            plan, rank = cut_per_worker(sizes, self.micro_batch_size, self.world_size), self.rank
        else:
            plan, rank = cut_global(sizes[0], self.micro_batch_size, self.world_size), self.rank
        counts = [len(pieces) for pieces in plan]
        first = sum(counts[:rank]) if self.shard else self.rank * _PLACES_PER_WORKER

        def fetch(piece: Piece, place: int) -> Any:
            seed_host(seed_at(seed, 0, 0, place))
            return load(parts[piece.part][piece.start : piece.stop])

        own = plan[rank]
        micro_batches = [fetch(piece, place) for place, piece in enumerate(own, first)]
        filler = [fetch(plan[0][0], 0)] if self.fills and not own else []
        return Share(micro_batches, [p.stop - p.start for p in own], counts, sum(sizes), fingerprint, filler)


def unchanged(value: Any) -> Any:
    return value


def with_last(items: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    """Each item, and whether it is the last. It reads one ahead."""
    held: list[Any] = []
    for item in items:
        if held:
            yield held.pop(), False
        held.append(item)
    if held:
        yield held.pop(), True
