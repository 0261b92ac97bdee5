"""What a script can set on a prepared model or optimizer that no `state_dict` holds: reading it, and setting it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samestep.checkpoint.format import checksum
from samestep.checkpoint.in_place import refilled
from samestep.checkpoint.layout import plain_key
from samestep.checkpoint.tree import encode
from samestep.torch_private import forward_hook_count, is_saved_buffer

# Anything larger is taken for data or a cache. Settings are compared at every save, and their first values are kept.
_MOST_BYTES = 2**24
_MOST_ITEMS = 10_000
_MODULE_MACHINERY = frozenset(vars(nn.Module())) - {"training"}
_OPTIMIZER_MACHINERY = ("state", "param_groups", "defaults", "rows")


class Setting(NamedTuple):
    """Names one setting, alike on any number of workers."""

    owner: str
    """Such as "models/model/blocks.0" or "optimizers/optimizer"."""
    name: str
    kind: str
    """One of "attribute", "requires_grad", "unsaved buffer", "buffer shape", "class" and "hooks"."""

    def __str__(self) -> str:
        return ".".join(filter(None, [*self.owner.split("/")[1:], self.name]))


class Value(NamedTuple):
    """A setting's value at one time."""

    mark: str
    """Equal for equal values."""
    content: Any
    is_storable: bool


def value_of(content: Any) -> Value:
    """`content` with its mark. Of something that cannot be stored, the mark says only what sort of thing it is."""

    def summary(tensor: Tensor, path: str) -> str:
        if type(tensor) is not Tensor or tensor.requires_grad or tensor.is_meta or tensor.nbytes > _MOST_BYTES:
            raise TypeError(path)
        return f"{tensor.dtype} {list(tensor.shape)} {checksum(tensor.cpu().contiguous()) if tensor.numel() else 0}"

    if content is None or type(content) in (bool, int, float, str):
        return Value(repr(content), content, True)
    try:
        if not is_data(content):
            # The order of a set differs from one process to the next.
            ordered = sorted(content, key=repr) if isinstance(content, set | frozenset) else content
            return Value(json.dumps(encode(ordered, "", summary)), content, True)
    except (TypeError, ValueError, RuntimeError):
        pass
    name = str(content) if isinstance(content, Enum) else getattr(content, "__qualname__", None)
    return Value(f"<{name if isinstance(name, str) else type(content).__name__}>", None, False)


def owners(models: Mapping[str, nn.Module], optimizers: Mapping[str, Optimizer]) -> dict[str, Any]:
    """Every module and optimizer, by the `owner` of its settings. A wrapper gives way to the module inside it."""
    found: dict[str, Any] = {f"optimizers/{name}": optimizer for name, optimizer in optimizers.items()}
    for name, model in models.items():
        found |= {f"models/{name}/{plain_key(model, path)}": module for path, module in model.named_modules()}
    return found


def keys_in(model: str, settings: Iterable[Setting]) -> set[str]:
    """Those of `settings` that belong to this model, spelt as keys of its `state_dict`."""
    prefix = f"models/{model}/"
    own = (setting for setting in settings if setting.owner.startswith(prefix))
    return {f"{setting.owner.removeprefix(prefix)}.{setting.name}".lstrip(".") for setting in own}


def observe(found: Mapping[str, Any]) -> dict[Setting, Value]:
    """All settings of these `owners`."""
    return {Setting(owner, name, kind): value for owner, item in found.items() for name, kind, value in _read(item)}


def attributes_of(item: Any) -> dict[str, Any]:
    """Those of a module or an optimizer that are not torch's machinery."""
    if isinstance(item, nn.Module):
        return {name: content for name, content in vars(item).items() if name not in _MODULE_MACHINERY}
    return {name: each for name, each in vars(item).items() if name not in _OPTIMIZER_MACHINERY and name[0] != "_"}


def is_data(content: Any) -> bool:
    return isinstance(content, dict | list | tuple | set) and len(content) > _MOST_ITEMS


def _read(item: Any) -> Iterator[tuple[str, str, Value]]:
    for name, content in attributes_of(item).items():
        yield name, "attribute", value_of(content)
    if not isinstance(item, nn.Module):
        return
    yield "", "class", Value(f"<{type(item).__name__}>", None, False)
    yield "", "hooks", Value(f"<{forward_hook_count(item)}>", None, False)
    for name, parameter in item.named_parameters(recurse=False):
        yield name, "requires_grad", value_of(parameter.requires_grad)
    for name, buffer in item.named_buffers(recurse=False, remove_duplicate=False):
        if is_saved_buffer(item, name):
            yield name, "buffer shape", value_of((buffer.shape, buffer.dtype))
        else:
            yield name, "unsaved buffer", value_of(buffer)


def assign(item: Any, setting: Setting, content: Any, device: torch.device) -> None:
    """Give one setting of a module or an optimizer this content, which it may keep."""
    live = getattr(item, setting.name, None)
    if setting.kind == "requires_grad":
        if live is not None:
            live.requires_grad_(content)
    elif setting.kind == "buffer shape":
        shape, dtype = content
        if live is None or (live.shape, live.dtype) != (shape, dtype):
            # The model's own state fills it.
            blank = torch.zeros(shape, dtype=dtype, device=device if live is None else live.device)
            item.register_buffer(setting.name, blank)
    elif setting.kind == "unsaved buffer":
        item.register_buffer(setting.name, refilled(live, content), persistent=False)
    else:
        setattr(item, setting.name, content if _is_view_of_parameter(item, live) else refilled(live, content))


def _is_view_of_parameter(item: Any, live: Any) -> bool:
    """As the `weight` of a module under spectral_norm is, until its first forward pass."""
    if not isinstance(item, nn.Module) or type(live) is not Tensor or live.layout != torch.strided:
        return False
    plain = (parameter for parameter in item.parameters() if type(parameter) is nn.Parameter)
    return any(parameter.untyped_storage() is live.untyped_storage() for parameter in plain)
