"""What every strategy does. The base itself is `strategy=None`: each worker trains its own copy."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.parallel.buffers import Buffers
from samestep.parallel.sums import Sums
from samestep.precision import Precision
from samestep.workers import Workers


class Strategy:
    """How workers share a model, its gradients and its optimizers."""

    name: ClassVar[str | None] = None
    holds_bitwise: ClassVar[bool] = False
    takes_combined_accum: ClassVar[bool] = True

    def __init__(self, workers: Workers, accum_dtype: torch.dtype | None, bitwise: bool) -> None:
        self.workers = workers
        self.peers = self._peers()
        """The workers that make one update together."""
        self.sums = self._sums(accum_dtype, bitwise)
        self.buffers = Buffers(self.peers, bitwise)
        self.rows: dict[torch.Tensor, range] = {}
        """For parameters whose optimizer state is sharded: the rows for which this worker holds it."""

    def check(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        """Refuses a model or `strategy_kwargs` that cannot work here, before the model is touched."""
        if options:
            raise ValueError(f"strategy=None takes no strategy_kwargs, and got {', '.join(options)}: leave them out")

    def prepare_model(self, model: nn.Module, precision: Precision, options: Mapping[str, Any]) -> nn.Module:
        """Takes a model that is on its device and alike on all workers. Returns what the user is to call."""
        precision.apply(model)
        self.sums.watch(model.parameters())
        self.buffers.watch(model, options.get("broadcast_buffers", True))
        return model

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        """Called again whenever the optimizer has gained parameters."""

    def settle(self) -> None:
        """Makes the models' parameters those that the optimizers hold, whatever a forward pass has left there."""

    def before_update(self, optimizer: Optimizer) -> None:
        pass

    def after_update(self, optimizer: Optimizer) -> None:
        pass

    def local(self, gradient: torch.Tensor) -> torch.Tensor:
        """The part of a reduced gradient that this worker holds."""
        return gradient

    def total(self, squares: torch.Tensor) -> torch.Tensor:
        """A sum over whole gradients, from the sum over their `local` parts."""
        return squares

    def full_model_state(self, model: nn.Module) -> dict[str, Any]:
        return model.state_dict()

    def full_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def _peers(self) -> Workers:
        return self.workers.alone()

    def _sums(self, accum_dtype: torch.dtype | None, bitwise: bool) -> Sums:
        return Sums(accum_dtype)


def check_keywords(target: Callable[..., Any], options: Mapping[str, Any], own: Sequence[str] = ()) -> None:
    """Refuses `strategy_kwargs` that torch's `target` does not take."""
    known = [*own, *list(inspect.signature(target).parameters)[1:]]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(
            f"{target.__name__} does not take {', '.join(unknown)}: strategy_kwargs can hold {', '.join(known)}"
        )


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def saved_parameters(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[Any, torch.Tensor]:
    """The parameter that each key of a `state_dict` stands for."""
    keys: Sequence[Any] = [key for group in state.get("param_groups", ()) for key in group["params"]]
    return dict(zip(keys, parameters_of(optimizer), strict=False))


def follows_rows(value: Any, rows: int) -> bool:
    """Whether a piece of optimizer state has an entry for each of this many rows of its parameter."""
    return isinstance(value, torch.Tensor) and value.ndim > 0 and len(value) == rows
