"""`strategy="dp"`: one process that spreads each micro-batch over its GPUs with torch's `DataParallel`."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from samestep.parallel.strategy import Settings, Strategy, check_keywords
from samestep.precision import AutocastForward
from samestep.workers import Workers


class OneProcess(Strategy):
    name = "dp"

    def __init__(self, workers: Workers, settings: Settings) -> None:
        if workers.world_size > 1:
            raise ValueError(f"strategy='dp' is for one process, and this run has {workers.world_size}: use 'ddp'")
        super().__init__(workers, settings)

    def check(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        check_keywords(nn.DataParallel, options)

    def prepare_model(
        self, model: nn.Module, name: str, options: Mapping[str, Any], fill: Callable[[], None]
    ) -> nn.Module:
        super().prepare_model(model, name, {}, fill)
        if len(self.workers.devices) < 2:
            warnings.warn(f"strategy='dp' needs two GPUs: running plainly on {self.workers.device}", stacklevel=3)
            return model
        return DataParallel(model, **{"device_ids": self.workers.devices, **options})


class DataParallel(nn.DataParallel):
    """Points each replica's autocast at the replica: torch copies attributes, and its threads forget the type."""

    def replicate(self, module: nn.Module, device_ids: Any) -> list[nn.Module]:
        replicas = super().replicate(module, device_ids)
        for replica in replicas:
            if isinstance(forward := replica.__dict__.get("forward"), AutocastForward):
                replica.forward = AutocastForward(replica, forward.precision, forward.replaced)
        return replicas
