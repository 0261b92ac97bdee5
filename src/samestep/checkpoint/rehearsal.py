"""Tries, at its first save, whether a model or an object in `extra` would take its own state back.

The load is tried on a twin, so that the run is untouched. The twin has the same tensors, so it takes no memory, and
every write to a tensor is skipped while it loads.
"""

import contextlib
import copy
import gc
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from samestep.checkpoint.model_state import hand_over, model_state
from samestep.checkpoint.tree import decode, encode
from samestep.tensors import is_dtensor

# Something larger holds data, and is not worth a copy.
_MOST_OBJECTS = 200_000
_MOST_ARRAY_BYTES = 2**24
_NOT_COPIED = (type, types.ModuleType, types.FunctionType, str, bytes, int, float, types.NoneType)


class _WithoutWrites(TorchFunctionMode):
    """Skips torch's functions that change a tensor."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_augmented = name.startswith("__i") and name not in ("__int__", "__index__", "__iter__", "__invert__")
        if (name.endswith("_") and not name.endswith("__")) or is_augmented or name == "module_load":
            return args[0] if args else kwargs.get("tensor")
        if name in ("__setitem__", "__set__", "__delete__") or kwargs.get("out") is not None:
            return kwargs.get("out")
        result = function(*args, **kwargs)
        return result.copy() if name in ("numpy", "__array__") else result


def _alias(tensor: Tensor) -> Tensor:
    """The tensor, or if it has attributes, as bitsandbytes' weights do, one on its memory with a copy of them."""
    if not vars(tensor) or type(tensor.detach()) is not Tensor:
        return tensor
    alias = tensor.detach().as_subclass(type(tensor))
    vars(alias).update(vars(tensor))
    return alias


def twin_of(item: Any) -> Any:
    """A copy that shares `item`'s tensors, or None if there can be none that is small and reaches nothing else."""
    seen: dict[int, Any] = {}
    shared: dict[int, Any] = {}
    pending, array_bytes = [item], 0
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, _NOT_COPIED):
            continue
        seen[id(value)] = value
        array_bytes += value.nbytes if isinstance(value, np.ndarray) else 0
        # The copy of something with a finaliser would close what the original still uses.
        reaches_out = is_dtensor(value) or isinstance(value, Optimizer) or hasattr(type(value), "__del__")
        if reaches_out or array_bytes > _MOST_ARRAY_BYTES or len(seen) + len(pending) > _MOST_OBJECTS:
            return None
        if isinstance(value, Tensor) or type(value).__module__.startswith("samestep."):
            shared[id(value)] = value
        else:
            pending += gc.get_referents(value)
    try:
        return copy.deepcopy(item, {key: _alias(v) if isinstance(v, Tensor) else v for key, v in shared.items()})
    except Exception:
        return None


def _as_loaded(value: Any) -> Any:
    """`value` as it would come back from a checkpoint, but on the tensors' own memory."""
    tensors: dict[str, Tensor] = {}

    def keep(tensor: Tensor, path: str) -> str:
        name = str(len(tensors))
        tensors[name] = tensor.detach()
        return name

    data = encode(value, "", keep)
    return decode(data, tensors.__getitem__, None)


def rehearse(what: str, item: Any, twin: Any = None) -> str | None:
    """A warning if `item`'s state is refused by `twin`, which is made now unless one was kept from the start."""
    if twin is None and not isinstance(item, dict):
        twin = twin_of(item)
    # A function that is not the twin's own method would load into the original.
    if twin is None or id(getattr(twin.load_state_dict, "__self__", None)) != id(twin):
        return None
    is_module = isinstance(item, nn.Module)
    if is_module:
        state = model_state(item)
        for key, value in state.items():
            state[key] = _as_loaded(value)
        # A load first makes room for buffers that have appeared or changed shape.
        for key, buffer in item.named_buffers():
            path, _, name = key.rpartition(".")
            with contextlib.suppress(AttributeError, KeyError):
                if getattr(getattr(twin.get_submodule(path), name, None), "shape", None) != buffer.shape:
                    twin.get_submodule(path).register_buffer(name, buffer, persistent=key in state)
    else:
        state = _as_loaded(item.state_dict())
    try:
        with torch.random.fork_rng(devices=[]), _WithoutWrites():
            if is_module:
                hand_over(twin, state)
            else:
                twin.load_state_dict(state)
    except Exception as error:
        return (
            f"this checkpoint would not load: {what} does not take back what its own state_dict gives "
            f"({type(error).__name__}: {error}). Correct its load_state_dict; the state is saved all the same"
        )
    return None
