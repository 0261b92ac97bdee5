"""`strategy="zero"`: as `"ddp"`, but each worker updates a part of the weights and keeps only that part's state."""

from torch.optim import Optimizer

from samestep.parallel.ddp import Replicated


class Zero(Replicated):
    name = "zero"
    takes_combined_accum = False

    def _divides(self, optimizer: Optimizer) -> bool:
        return True
