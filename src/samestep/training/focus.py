"""Which batch the user's code is working on, so that `backward`, `gather` and `mean` need not be told."""

from dataclasses import dataclass

from samestep.data.share import MicroBatch, Share


@dataclass
class Focus:
    step: Share | None = None
    """Set for the whole body of a `steps` loop."""
    micro_batch: MicroBatch | None = None
    """Set inside the loop over a step."""
    plain: MicroBatch | None = None
    """Set inside a plain loop over a loader, until the training moves on."""
    plain_unit: float = 1.0

    @property
    def latest(self) -> MicroBatch | None:
        return self.plain or self.micro_batch

    def fingerprint_for(self, method: str) -> int:
        """For a collective about the current batch, once it is known that all workers will call it."""
        if self.plain is not None:
            return self.plain.share.fingerprint
        if self.micro_batch is not None and len(set(self.micro_batch.share.counts)) > 1:
            raise RuntimeError(
                f"engine.{method} needs all workers, but they have {self.micro_batch.share.counts} micro-batches in "
                "this step: add up inside the micro-batch loop, and call it once after it"
            )
        return 0
