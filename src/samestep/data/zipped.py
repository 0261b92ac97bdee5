"""A tuple of loaders as one: the first sets the epochs and the cut, and the others cycle beside it."""

from collections.abc import Iterator, Sequence
from typing import Any

from samestep.data.batches import fingerprint
from samestep.data.loader import Loader
from samestep.data.share import Place, Share
from samestep.data.sketches import Trace
from samestep.reporting import warn
from samestep.workers.metrics import BatchCheck


class Zipped:
    """What the loop over steps uses of a `Loader`. Each micro-batch is a tuple, with a part from each loader."""

    def __init__(self, loaders: Sequence[Loader]) -> None:
        if not loaders or len({loader.name for loader in loaders}) < len(loaders):
            raise ValueError(
                "a tuple of loaders needs at least one, and each only once: for a second order over the same dataset, "
                "prepare a second DataLoader"
            )
        for position, loader in enumerate(loaders):
            cutter = loader.cutter
            if cutter.world_size > 1 and (not cutter.shard or (position and cutter.per_worker)):
                raise ValueError(
                    f"in a tuple, loader {loader.name!r} must have global batches for the engine to cut: drop its "
                    "DistributedSampler, shard=False or batch_size_is='per_worker', or take its batches from a plain "
                    "iterator in each step"
                )
        self._loaders, self._first = loaders, loaders[0]
        self._cycles = [_Cycle(loader, position) for position, loader in enumerate(loaders) if position]
        self._lockstep = any(loader.cutter.lockstep for loader in loaders)
        self._uncounted: list[Place] = []  # every loader's, after the latest share
        self.name = self._first.name

    def __len__(self) -> int:
        return len(self._first)

    @property
    def place(self) -> Place:
        return self._first.place

    @place.setter
    def place(self, place: Place) -> None:
        self._first.place = place
        if self._uncounted and place is self._uncounted[0]:
            for loader, own in zip(self._loaders, self._uncounted, strict=True):
                loader.place = own

    def steps_left(self, epochs: int) -> int:
        return self._first.steps_left(epochs)

    def check_bitwise(self) -> None:
        self._first.check_bitwise()

    def deal(self, fills: bool, in_rounds: bool, is_recorded: bool) -> None:
        for loader in self._loaders:
            loader.deal(fills or self._lockstep, in_rounds, is_recorded)

    def training_epoch(self) -> Iterator[tuple[Share, Place]]:
        for first, place in self._first.training_epoch():
            shares, places = zip((first, place), *(cycle.cut_like(first) for cycle in self._cycles), strict=True)
            self._uncounted = list(places)
            yield self._joined(shares), place

    def on_device(self, micro_batches: list[Any]) -> Iterator[Any]:
        parts = (loader.on_device([each[n] for each in micro_batches]) for n, loader in enumerate(self._loaders))
        return zip(*parts, strict=True)

    def _joined(self, shares: Sequence[Share]) -> Share:
        first, checks = shares[0], [BatchCheck.unpack(share.fingerprint) for share in shares]
        check = BatchCheck(hash(tuple(each.exact for each in checks)), hash(tuple(each.sketch for each in checks)))
        in_proportion = all(
            own * first.samples == firsts * share.samples
            for share in shares[1:]
            for own, firsts in zip(sum(share.pieces, ()), sum(first.pieces, ()), strict=True)
        )
        return first._replace(
            micro_batches=list(zip(*(share.micro_batches for share in shares), strict=True)),
            filler=list(zip(*(share.filler for share in shares), strict=False)),
            fingerprint=check.pack(),
            trace=_joined_trace([share.trace for share in shares]),
            lockstep=self._lockstep,
            in_proportion=in_proportion,
        )


def _joined_trace(traces: Sequence[Trace]) -> Trace:
    contents = None if traces[0].contents is None else sum(each.contents or 0 for each in traces)
    indices = tuple(sum(each, ()) for each in zip(*(each.indices for each in traces), strict=True))
    return Trace(fingerprint([each.sketch for each in traces]), contents=contents, indices=indices)


class _Cycle:
    """The shares of a loader that is not the first, epoch after epoch."""

    def __init__(self, loader: Loader, position: int) -> None:
        self._loader, self._position = loader, position
        self._epoch: Iterator[tuple[Share, Place]] | None = None

    def cut_like(self, first: Share) -> tuple[Share, Place]:
        loader = self._loader
        loader.follow(first.pieces)
        while True:
            self._epoch = self._epoch or loader.training_epoch(self._position)
            if (item := next(self._epoch, None)) is not None:
                share, place = item
                if share.counts == first.counts:
                    return item
                self._tell_of_too_few(share, place, sum(first.counts))
            else:
                place = loader.place._replace(ended=True)
            # What is left of the epoch trains no step, so it needs none to be counted.
            loader.place, self._epoch = place, None

    def _tell_of_too_few(self, share: Share, place: Place, pieces: int) -> None:
        problem = (
            f"a batch of loader {self._loader.name!r} has {share.samples} samples, too few for the {pieces} "
            "micro-batches of the first loader's"
        )
        if not place.ended or place.batches == 1:
            raise ValueError(f"{problem}: raise its batch_size, or the first loader's micro_batch_size")
        warn(f"{problem}. It is the short last one of its epoch, and is left out: drop_last=True says so in advance")
