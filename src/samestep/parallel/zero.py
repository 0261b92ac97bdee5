"""`strategy="zero"`: as `"ddp"`, but each worker gets, updates and keeps the state of only a part of the weights."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from samestep.optim.core.driven import Driven
from samestep.parallel.ddp import Replicated


class Zero(Replicated):
    name = "zero"
    takes_combined_accum = False
    options = (*Replicated.options, "shard_gradients")

    def check(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        super().check(model, options)
        if not isinstance(options.get("shard_gradients", False), bool):
            raise ValueError(f"shard_gradients={options['shard_gradients']!r} must be True or False")

    def prepare_model(
        self, model: nn.Module, name: str, options: Mapping[str, Any], fill: Callable[[], None]
    ) -> nn.Module:
        if options.get("shard_gradients") and self.workers.world_size > 1:
            self.gradients.reduces_every_backward = True
        return super().prepare_model(model, name, options, fill)

    def check_optimizer(self, optimizer: Driven, shard_state: bool | None) -> None:
        self._warn_unless_by_tensor(optimizer, shard_state, "pass shard_state=False to keep it whole")

    def _divides(self, optimizer: Driven) -> bool:
        return True
