"""Autocast around a model's forward pass, and the loss scale."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samestep.nested import map_leaves
from samestep.scalars import Flag, Scalar, on_device, where

_COMPUTE_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16, "bf16-true": torch.bfloat16}


@dataclass(frozen=True)
class Precision:
    """One of the four precisions, on one type of device."""

    name: str
    device_type: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in _COMPUTE_TYPES:
            raise ValueError(f"precision={self.name!r} is unknown: use one of {', '.join(map(repr, _COMPUTE_TYPES))}")

    @property
    def rounds_weights(self) -> bool:
        return self.name == "bf16-true"

    def autocast(self) -> AbstractContextManager[Any]:
        # bf16-true needs it too: a buffer that is left in fp32 makes fp32 activations, which meet bf16 weights.
        dtype = _COMPUTE_TYPES[self.name]
        return nullcontext() if dtype is None else torch.autocast(self.device_type, dtype)

    def apply(self, model: nn.Module) -> None:
        """Makes the model's forward pass run in this precision."""
        model = getattr(model, "_orig_mod", model)  # Inside torch.compile's wrapper, so that the order does not matter.
        if self.rounds_weights:
            _round_parameters(model)
        own = model.__dict__.pop("forward", None)
        if isinstance(own, AutocastForward):  # A copy of a prepared model.
            own = own.replaced
        if self.name != "fp32":
            model.forward = AutocastForward(model, self, own)
        elif own is not None:
            model.forward = own


def _round_parameters(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:
            continue  # torch's BatchNorm needs its weights in the type of its statistics, and buffers are left alone.
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.data = parameter.data.bfloat16()


class AutocastForward:
    """Stands in for one model's `forward`. Unlike a closure, it pickles and follows the model into a deep copy."""

    def __init__(self, model: nn.Module, precision: Precision, replaced: Callable[..., Any] | None) -> None:
        self.model = model
        self.precision = precision
        self.replaced = replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own method. Libraries that inspect `forward`'s signature follow this name."""
        return self.replaced or type(self.model).forward.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.precision.rounds_weights:
            args, kwargs = map_leaves(torch.Tensor.bfloat16, (args, kwargs), _is_float)
        with self.precision.autocast():
            if self.replaced is None:
                output = type(self.model).forward(self.model, *args, **kwargs)
            else:
                output = self.replaced(*args, **kwargs)
        # The loss is computed outside autocast, and must not be summed in 16 bits.
        return map_leaves(torch.Tensor.float, output, _is_half)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


class LossScale:
    """The factor that keeps fp16 gradients out of underflow. A dynamic one follows `torch.amp.GradScaler`'s rule."""

    FIRST = 2.0**16
    GROWS_AFTER = 2000
    LARGEST = 2.0**64

    per_worker = False
    value: Scalar
    _clean: Scalar  # applied steps since the scale last changed

    def __init__(self, setting: float | str | None, precision: Precision, device: torch.device | None) -> None:
        """`device` is where a dynamic scale lives, or `None` for the host."""
        if setting is None and precision.name == "fp16":
            setting = "dynamic"
        is_number = isinstance(setting, int | float) and not isinstance(setting, bool) and 0 < setting < math.inf
        if not (is_number or setting in (None, "dynamic")):
            raise ValueError(f"loss_scale={setting!r} must be a positive number or 'dynamic'")
        self.enabled = setting is not None
        self.dynamic = setting == "dynamic"
        self._device = device if self.dynamic else None
        self._set(self.FIRST if self.dynamic else float(setting or 1), 0)

    def update(self, overflowed: Flag, applied: Flag) -> None:
        """Halves the scale after an overflow, and doubles it after `GROWS_AFTER` applied steps without one."""
        if not self.dynamic:
            return
        clean = where(overflowed, 0.0, self._clean + applied)
        grows = clean >= self.GROWS_AFTER
        value = self.value * where(overflowed, 0.5, where(grows & (self.value < self.LARGEST), 2.0, 1.0))
        clean = where(grows, 0.0, clean)
        if isinstance(self.value, torch.Tensor) and isinstance(self._clean, torch.Tensor):
            self.value.fill_(value)  # In place, so that a captured CUDA graph sees it.
            self._clean.fill_(clean)
        else:
            self.value, self._clean = value, clean

    def state_dict(self) -> dict[str, Any]:
        return {"dynamic": self.dynamic, "scale": float(self.value), "clean_steps": int(self._clean)}

    def check_state(self, state: dict[str, Any]) -> None:
        """Any stored scale fits: a static one is the script's to choose."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.dynamic and state["dynamic"]:
            self._set(state["scale"], state["clean_steps"])

    def _set(self, value: float, clean: float) -> None:
        self.value = value if self._device is None else on_device(value, self._device)
        self._clean = clean if self._device is None else on_device(clean, self._device)
