"""`strategy="ddp"`: a copy of the model on each worker, and gradients summed over all."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.parallel.bitwise import TreeSums
from samestep.parallel.buckets import BucketSums
from samestep.parallel.ownership import Ownership
from samestep.parallel.strategy import Strategy
from samestep.parallel.sums import Sums
from samestep.precision import Precision
from samestep.workers import Workers

_OPTIONS = ("bucket_cap_mb", "broadcast_buffers")


class Replicated(Strategy):
    name: ClassVar[str] = "ddp"
    holds_bitwise = True

    def __init__(self, workers: Workers, accum_dtype: torch.dtype | None, bitwise: bool) -> None:
        super().__init__(workers, accum_dtype, bitwise)
        self._ownership = Ownership(workers, self.rows)

    def check(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise ValueError(
                f"strategy={self.name!r} takes only {' and '.join(_OPTIONS)} in strategy_kwargs: leave out "
                f"{', '.join(unknown)}. It does not use torch's DDP wrapper, and finds unused parameters by itself"
            )
        if not options.get("bucket_cap_mb", 1) > 0:
            raise ValueError(f"bucket_cap_mb={options['bucket_cap_mb']!r} must be a positive number of megabytes")

    def prepare_model(self, model: nn.Module, precision: Precision, options: Mapping[str, Any]) -> nn.Module:
        if "bucket_cap_mb" in options:
            self.sums.bucket_bytes = int(options["bucket_cap_mb"] * 2**20)
        return super().prepare_model(model, precision, options)

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        if self.workers.world_size == 1:
            return
        if self._divides(optimizer):
            self._ownership.divide(optimizer)
        elif hasattr(optimizer, "group"):
            optimizer.group = self.workers.world

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._ownership:
            self._ownership.before_update(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._ownership:
            self._ownership.after_update()

    def full_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._ownership.gather(optimizer) if optimizer in self._ownership else optimizer.state_dict()

    def _divides(self, optimizer: Optimizer) -> bool:
        return getattr(optimizer, "divides_work", False)

    def _peers(self) -> Workers:
        return self.workers

    def _sums(self, accum_dtype: torch.dtype | None, bitwise: bool) -> Sums:
        if bitwise:
            return TreeSums(self.workers, accum_dtype)
        return BucketSums(self.workers, accum_dtype) if self.workers.world_size > 1 else Sums(accum_dtype)
