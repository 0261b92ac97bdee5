"""What every strategy does. The base itself is `strategy=None`: each worker trains its own copy."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from samestep.optim.core.driven import Driven
from samestep.parallel.buffers import Buffers
from samestep.parallel.gradients import Gradients
from samestep.parallel.pipeline import Pipeline
from samestep.parallel.plan import Axes, Entry, ShardPlan
from samestep.parallel.sharding import Sharding
from samestep.precision import Precision
from samestep.reporting import warn
from samestep.torch_private import uncompiled
from samestep.workers import Workers


class Settings(NamedTuple):
    """The engine's arguments that a strategy goes by."""

    precision: Precision
    accum_dtype: torch.dtype | None
    bitwise: bool
    replicas: int = 1


class Strategy:
    """How workers share a model, its gradients and its optimizers. It writes the shard plan, and picks the pipeline."""

    name: ClassVar[str | None] = None
    holds_bitwise: ClassVar[bool] = False
    takes_combined_accum: ClassVar[bool] = True
    takes_in_backward: ClassVar[bool] = True
    cuts_weights: ClassVar[bool] = False

    def __init__(self, workers: Workers, settings: Settings) -> None:
        self.workers, self.settings = workers, settings
        self.peers = self._peers()
        """The workers that make one update together."""
        self.sharding = Sharding(self._axes(), self.peers.rank, settings.accum_dtype)
        self.gradients = self._gradients()
        self.buffers = Buffers(self.peers, settings.bitwise)

    def check(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        """Refuses a model or `strategy_kwargs` that cannot work here, before the model is touched."""
        if options:
            raise ValueError(f"strategy=None takes no strategy_kwargs, and got {', '.join(options)}: leave them out")

    def rows_to_hold(self, parameter: torch.Tensor) -> range:
        """The rows of a parameter's weight that this worker will have once it is prepared."""
        entry = Entry("", tuple(parameter.shape), parameter.dtype, parameter.device)
        plan = ShardPlan(self.sharding.plan.axes).with_parameters([entry], cut_weights=self.cuts_weights)
        return plan.weight_rows(0, self.sharding.rank)

    def home_of_weights(self, device: torch.device, options: Mapping[str, Any]) -> torch.device:
        """Where a model that computes on `device` keeps its weights."""
        return device

    def prepare_model(
        self, model: nn.Module, name: str, options: Mapping[str, Any], fill: Callable[[], None]
    ) -> nn.Module:
        """Takes a model that is on its device and alike on all workers. Returns what the user is to call.

        `fill` gives its meta parameters their memory and values, once they have their type and are sharded.
        """
        self.settings.precision.apply(model)
        fill()
        self._take_in(model, name)
        self.buffers.watch(model, options.get("broadcast_buffers", True))
        return model

    def check_optimizer(self, optimizer: Driven, shard_state: bool | None) -> None:
        """Refuses an optimizer that cannot work here, or warns of one that may not."""

    def prepare_optimizer(self, optimizer: Driven, new: Sequence[torch.Tensor], shard_state: bool | None) -> None:
        """Takes note of the optimizer's `new` parameters: at first all, later those of the groups that it gains."""

    def reshard(self) -> None:
        """Makes the models' parameters those that the optimizers hold, whatever a forward pass has left there."""

    def full_model_state(self, model: nn.Module) -> dict[str, Any]:
        return model.state_dict()

    def full_optimizer_state(self, optimizer: Driven) -> dict[str, Any]:
        return optimizer.optimizer.state_dict()

    def _take_in(self, model: nn.Module, name: str, *, cut_weights: bool = False) -> None:
        named = ((f"{name}.{key}", parameter) for key, parameter in uncompiled(model).named_parameters())
        self.gradients.watch(self.sharding.add(named, cut_weights=cut_weights))

    def _warn_unless_by_tensor(self, optimizer: Driven, shard_state: bool | None, advice: str) -> None:
        if shard_state is None and not optimizer.works_by_tensor and self.peers.world_size > 1:
            warn(
                f"under strategy={self.name!r} each worker's {type(optimizer.optimizer).__name__} sees only a part of "
                "the parameters. If it uses a statistic of them all, as Prodigy does, the result is wrong: "
                f"{advice}. If it does not, pass shard_state=True to prepare_optimizer"
            )

    def _peers(self) -> Workers:
        return self.workers.alone()

    def _axes(self) -> Axes:
        return Axes(replicate=1, shard=self.peers.world_size)

    def _gradients(self) -> Gradients:
        return Pipeline(self.peers, self.sharding, self.settings.bitwise)


def check_keywords(target: Callable[..., Any], options: Mapping[str, Any], own: Sequence[str] = ()) -> None:
    """Refuses `strategy_kwargs` that torch's `target` does not take."""
    known = [*own, *list(inspect.signature(target).parameters)[1:]]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(
            f"{target.__name__} does not take {', '.join(unknown)}: strategy_kwargs can hold {', '.join(known)}"
        )
