"""One global batch, as the body of a `steps` loop sees it."""

from collections.abc import Iterator
from typing import Any

from samestep.data.loader import Loader
from samestep.data.seeds import Generators
from samestep.data.share import MicroBatch, Place, Share
from samestep.training.update import Updater


class Step:
    """One global batch. Iterating it gives this worker's micro-batches, as often as you like.

    Attributes:
        index: counts steps from 0, across resumes.
        epoch: counts the loader's epochs from 0.
        ends_epoch: whether this is its epoch's last step.
    """

    def __init__(
        self, index: int, share: Share, place: Place, loader: Loader, updater: Updater, generators: Generators
    ) -> None:
        self.index = index
        self.epoch = place.epoch
        self.ends_epoch = place.ended
        self._share, self._loader, self._updater, self._generators = share, loader, updater, generators
        self._passes = 0
        self._stopping = False
        first, own = sum(share.counts[: loader.cutter.rank]), len(share.sizes)
        length = max(share.counts) if updater.strategy.sums.needs_every_backward else own
        self._batches = share.micro_batches + (share.micro_batches[:1] or share.filler) * (length - own)
        self._records = [
            MicroBatch(share, size, first + number, number >= own, number == length - 1)
            for number, size in enumerate(share.sizes + [0] * (length - own))
        ]

    def stop(self) -> None:
        """Ends the loop after this step, on all workers, whichever of them calls it. A checkpoint is saved first."""
        self._stopping = True

    def __iter__(self) -> Iterator[Any]:
        focus, strategy = self._updater.focus, self._updater.strategy
        if focus.step is not self._share or focus.micro_batch is not None:
            raise RuntimeError("iterate a step only in its own turn of the steps loop, and one pass after the other")
        number, self._passes = self._passes, self._passes + 1
        counts = self._share.counts if strategy.peers is strategy.workers else [len(self._records)]
        strategy.sums.begin_pass(counts)
        strategy.buffers.begin_pass(counts)
        began = None
        try:
            for record, batch in zip(self._records, self._loader.on_device(self._batches), strict=True):
                self._generators.move_to("micro-batch", self.index, number, record.place)
                focus.micro_batch, focus.plain = record, None
                began = strategy.buffers.begin_micro_batch()
                yield batch
                ended, began = began, None
                strategy.buffers.end_micro_batch(ended, record.is_filler)
        finally:
            if focus.step is self._share:
                if began is not None:  # The user's loop was left early.
                    strategy.buffers.end_micro_batch(began, record.is_filler)
                focus.micro_batch = None
                self._generators.move_to("step", self.index, self._passes)

    def __repr__(self) -> str:
        return f"Step(index={self.index}, epoch={self.epoch}, ends_epoch={self.ends_epoch})"
