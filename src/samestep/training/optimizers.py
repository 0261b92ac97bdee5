"""The optimizers that an engine has prepared, and one update of each kind of them."""

import inspect
import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from samestep.optim.core.base import BaseOptimizer
from samestep.parallel.strategy import Strategy, parameters_of
from samestep.parallel.sums import mask_of
from samestep.scalars import Flag, Scalar, is_one, where


@dataclass(eq=False)
class Prepared:
    """One prepared optimizer."""

    optimizer: Optimizer
    name: str
    strategy: Strategy
    parameters: list[torch.Tensor] = field(default_factory=list)
    mask: int = 0
    _listed: int = -1
    _stepping: bool = False

    def __post_init__(self) -> None:
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise ValueError(
                f"{type(self.optimizer).__name__} runs the model itself through a closure, which engine.step cannot "
                "do: use it in a plain torch loop"
            )
        self.refresh()
        self.optimizer.register_step_pre_hook(partial(_refuse_direct_step, weakref.ref(self)))
        if isinstance(self.optimizer, BaseOptimizer):
            self.optimizer.clips_itself = False

    @property
    def max_grad_norm(self) -> float | None:
        return self.optimizer.max_grad_norm if isinstance(self.optimizer, BaseOptimizer) else None

    @property
    def absorbs_gradients(self) -> bool:
        return getattr(self.optimizer, "absorbs_gradients", False)

    def refresh(self) -> None:
        """Takes note of param groups that were added since the last call."""
        if sum(len(group["params"]) for group in self.optimizer.param_groups) == self._listed:
            return
        listed, sums = parameters_of(self.optimizer), self.strategy.sums
        if foreign := [parameter for parameter in listed if parameter not in sums.index]:
            raise ValueError(
                f"{len(foreign)} of the optimizer's {len(listed)} parameters (the first has shape "
                f"{tuple(foreign[0].shape)}) belong to no prepared model: call engine.prepare_model first, on every "
                "module that has parameters, and build the optimizer from the model that it returns"
            )
        self.strategy.prepare_optimizer(self.optimizer)
        self.parameters, self._listed = list(dict.fromkeys(listed)), len(listed)
        indices = [sums.index[parameter] for parameter in self.parameters]
        if self.absorbs_gradients:
            sums.absorbed.update(indices)
        else:
            self.mask = mask_of(indices)

    def gradients(self) -> list[torch.Tensor]:
        """This worker's part of the reduced gradients."""
        gradients = (parameter.grad for parameter in self.parameters)
        return [self.strategy.local(gradient) for gradient in gradients if gradient is not None]

    def update(self, scale: Scalar, skipped: Flag) -> None:
        """Steps on the gradients divided by `scale`."""
        self.strategy.before_update(self.optimizer)
        self._stepping = True
        try:
            if self.absorbs_gradients:
                self.optimizer.step()
            elif isinstance(self.optimizer, BaseOptimizer):
                self.optimizer.step(
                    scale=torch.tensor(math.nan) if skipped is True else where(skipped, math.nan, scale)
                )
            elif skipped:
                self.optimizer._opt_called = True  # type: ignore[attr-defined] # Or a scheduler warns of a wrong order.
            else:
                if not is_one(scale):
                    multiply(self.gradients(), 1 / scale)
                self._step_plainly()
        finally:
            self._stepping = False
        self.strategy.after_update(self.optimizer)

    def _step_plainly(self) -> None:
        if self.strategy.sums.accum_dtype is not None:
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to(parameter.dtype)
        self.optimizer.step()


@torch.no_grad()
def multiply(gradients: list[torch.Tensor], factor: Scalar) -> None:
    if is_one(factor):
        return
    values = [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]
    for device in {value.device for value in values}:
        own = factor.to(device, torch.float32) if isinstance(factor, torch.Tensor) else factor
        torch._foreach_mul_([value for value in values if value.device == device], own)


def _refuse_direct_step(owner: "weakref.ref[Prepared]", optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    prepared = owner()
    if prepared is not None and not prepared._stepping:
        raise RuntimeError(
            "optimizer.step() was called on a prepared optimizer, whose gradients are still one worker's scaled sums: "
            "call engine.step(optimizer) instead"
        )
