"""One worker's part of one step: what a loader process makes, and what the engine needs to know of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from samestep.data.batches import contents_of
from samestep.data.parcel import Parcel
from samestep.data.plan import Cut, cut_global, cut_like, cut_per_worker
from samestep.data.seeds import seed_at, seed_host
from samestep.data.sketches import Trace
from samestep.dividing import places_of
from samestep.workers.metrics import BatchCheck

# Where each worker's batches are its own, no worker knows its places while it loads: each counts from its own base.
_PLACES_PER_WORKER = 1024
# There, they compare this many batches of each epoch sample by sample.
_BATCHES_COMPARED = 256

Pieces = tuple[tuple[int, ...], ...]


class Share(NamedTuple):
    """This worker's micro-batches of a global batch. A named tuple, because `pin_memory` looks inside those."""

    micro_batches: list[Any]
    sizes: list[int]
    counts: list[int]  # of every worker's micro-batches
    samples: int  # in the global batch
    fingerprint: int  # a packed `BatchCheck` of the global batch, for workers to compare
    filler: list[Any]  # one micro-batch to repeat, if this worker has none and must run the loop's body
    trace: Trace = Trace()
    lockstep: bool = False  # whether all workers must run equally many micro-batches, whatever the strategy
    pieces: Pieces = ()  # the sizes of the global batch's micro-batches, in order, in a run for each worker
    in_proportion: bool = True  # whether each has the same part of every loader's batch, in a tuple of loaders
    number: int = 0  # of a stream's batch, as in `Place`


@dataclass(slots=True, eq=False)
class MicroBatch:
    """What the engine knows of the micro-batch that the loop's body is working on."""

    share: Share
    size: int
    place: int  # in the global batch
    is_filler: bool
    is_last: bool  # of this worker's
    is_open: bool = True  # until a plain loop has moved on
    is_evaluated: bool = False  # by `engine.evaluate`, which drops a filler by itself


class Place(NamedTuple):
    """How far a loader has got, in global batches."""

    epoch: int = 0
    batches: int = 0
    ended: bool = False
    fingerprint: int | None = None  # of the latest batch, to tell whether the sampler repeats itself on a resume
    stream: dict[str, Any] | None = None  # a StatefulDataLoader's state
    due: int | None = None  # the sketch of the next batch, if the epoch has one
    sizes: list[list[int]] | None = None  # from `set_batch_size`: [number of a batch, the size from there on]
    number: int | None = None  # of a stream's next batch: it skips those of loader processes that have run out
    length: int | None = None  # of a map-style dataset when the epoch began, since a replay buffer grows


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
    in_rounds: bool = False
    multiple_of: int = 1
    lockstep: bool = False
    sizes: list[list[int]] | None = None  # as in `Place`
    like: Pieces = ()  # the cut to follow, for a loader that is not the first in a tuple
    is_recorded: bool = False  # whether the run keeps a record, for which a share's trace says more

    @property
    def parts(self) -> int:
        """How many of the user's batches make one step."""
        return self.world_size if self.per_worker and self.shard else 1

    def batch_size(self, batch: int, default: int) -> int:
        """The size of the user's batches in one step of an epoch."""
        return next((size for first, size in reversed(self.sizes or []) if first <= batch), default)

    def group(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        """The user's batches, step by step."""
        batches = iter(batches)
        while (parts := list(islice(batches, self.parts))) and (len(parts) == self.parts or not self.drop_last):
            yield parts

    def needs_rows(self, batch: int) -> bool:
        """Whether a check looks at each sample of this batch of an epoch."""
        return batch == 0 or (not self.shard and self.world_size > 1 and batch < _BATCHES_COMPARED)

    def take(
        self,
        parts: Sequence[Any],
        load: Callable[[Any], Any],
        seed: int,
        exact: int,
        trace: Trace,
        are_indices: bool = False,
    ) -> Share:
        """Calls `load` on this worker's slices of `parts`, each under the seed of its place."""
        sizes = [len(part) for part in parts]
        plan, rank = self._plan(sizes), self.rank if self.shard else 0
        counts = [len(cuts) for cuts in plan]
        places = places_of(counts, rank, self.in_rounds)
        first = 0 if self.shard else self.rank * _PLACES_PER_WORKER

        def fetch(cut: Cut, place: int) -> Any:
            seed_host(seed_at(seed, 0, 0, place))
            return load(parts[cut.part][cut.start : cut.stop])

        in_order = list(chain.from_iterable(plan))
        own = [in_order[place] for place in places]
        contents: list[int] = []

        def fetch_own(place: int) -> Any:
            micro_batch = fetch(in_order[place], first + place)
            if self.is_recorded:
                contents.append(contents_of(micro_batch, first + place))
            return micro_batch

        fetched = map(fetch_own, places)
        micro_batches: Any = Parcel(fetched) if len(own) > 1 and get_worker_info() else list(fetched)
        filler = [fetch(plan[0][0], 0)] if self.fills and in_order and not own else []
        check = BatchCheck(exact, trace.sketch).pack()
        if self.is_recorded:
            indices = tuple((parts[cut.part][cut.start : cut.stop] if are_indices else [],) for cut in own)
            trace = replace(trace, contents=sum(contents) % 2**32, indices=indices)
        own_sizes = [cut.stop - cut.start for cut in own]
        pieces = tuple(tuple(cut.stop - cut.start for cut in cuts) for cuts in plan)
        return Share(micro_batches, own_sizes, counts, sum(sizes), check, filler, trace, self.lockstep, pieces)

    def _plan(self, sizes: list[int]) -> list[list[Cut]]:
        if self.like:
            return cut_like(sizes[0], self.like, self.multiple_of)
        if self.shard and self.per_worker:
            return cut_per_worker(sizes, self.micro_batch_size, self.world_size, self.multiple_of)
        return cut_global(sizes[0], self.micro_batch_size, self.world_size if self.shard else 1, self.multiple_of)


def unchanged(value: Any) -> Any:
    return value


def with_next(items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each item, and the one after it or `None`. It reads one ahead."""
    return pairwise(chain(items, [None]))
