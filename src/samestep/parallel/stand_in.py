"""What `.grad` holds while the real gradient is on its way, so that code which uses it too early is told."""

from typing import Any

import torch
from torch import Tensor

from samestep.reporting import warn

EDITED = (
    "a gradient was changed while it was still one worker's scaled sum: call engine.unscale(optimizer) before "
    "editing .grad, or clip with engine.step(optimizer, clip_norm=...)"
)
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_ALIASES = (Tensor.data.__get__, Tensor.detach)  # type: ignore[attr-defined]


class StandIn(Tensor):
    """Zeros that take no memory. Writing to them is an error, and reading them gives a warning."""

    @classmethod
    def like(cls, parameter: Tensor) -> "StandIn":
        zero = torch.zeros((), dtype=parameter.grad_dtype or parameter.dtype, device=parameter.device)
        return zero.expand(parameter.shape).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            raise RuntimeError(EDITED)
        result = super().__torch_function__(func, types, args, kwargs)
        if name == "__get__" or func in _ALIASES:
            return result
        warn(".grad was read before it was reduced, and gave zeros: call engine.unscale(optimizer) first")
        if isinstance(result, list | tuple):
            return type(result)(map(_plain, result))
        return _plain(result)


def _plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if isinstance(value, StandIn) else value
