"""Takes a fingerprint of everything that a running script's variables hold, to find what a checkpoint leaves out."""

import functools
import inspect
import itertools
import operator
import pickle
import random
import site
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FrameType, FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from samestep.checkpoint.format import checksum
from samestep.nested import tensors_in
from samestep.tensors import is_dtensor
from samestep.torch_private import STEP_COUNT

# A variable may hold a whole data set, and is looked at after every step.
_SAMPLED_VALUES, _WHOLE_UP_TO = 1024, 1 << 22
_ITEMS_AT_EACH_END, _PARTS_OF_A_VARIABLE, _DEEPEST = 256, 20_000, 12

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), "<frozen")
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_COUNTING_ITERATORS: tuple[Any, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))

Kind = Literal["state", "generator", "tensor", "plain"]
"""Part of a module or a `state_dict`; a random generator; any other tensor or array; what may be only a log."""


@dataclass(frozen=True)
class Value:
    """One number, string or tensor that a variable holds."""

    variable: str
    kind: Kind
    digest: str
    """Equal for equal values. A number's is its `repr`."""
    sample: np.ndarray | None = None
    """For state, some of its numbers, to compare with a tolerance."""


@dataclass(frozen=True)
class _Place:
    """What is known of a value from the way to it."""

    path: str
    depth: int = 0
    in_state: bool = False
    in_library: bool = False
    """Other people's objects count and time all sorts of things, so their plain values are passed over."""
    may_be_cache: bool = False
    """An attribute of a model or a data set can differ to no effect, so whatever it holds counts as plain."""

    def inside(self, step: str) -> "_Place":
        return replace(self, path=self.path + step, depth=self.depth + 1)


def tensor_checksum(tensor: Tensor) -> int:
    return checksum(tensor.detach().to_dense().cpu().contiguous()) if tensor.numel() else 0


def tensor_digest(tensor: Tensor) -> str:
    looked_at = tensor if tensor.numel() <= _WHOLE_UP_TO else _spread(tensor, _WHOLE_UP_TO // 16)
    return f"tensor {tensor_checksum(looked_at)}"


def tensor_sample(tensor: Tensor) -> np.ndarray:
    values = _spread(tensor, _SAMPLED_VALUES)
    return (torch.view_as_real(values).flatten() if values.is_complex() else values).cpu().double().numpy().copy()


def _spread(tensor: Tensor, count: int) -> Tensor:
    flat = tensor.detach().to_dense().flatten()
    return flat[:: len(flat) // count | 1]


def script_values(
    models: Mapping[str, nn.Module], optimizers: Mapping[str, Optimizer], extra: Mapping[str, Any]
) -> dict[str, Value]:
    """By path, what the variables of the calling script hold, apart from prepared weights and optimizer state."""
    walk = _Walk(models.values(), optimizers.values())
    named = {f"extra[{name!r}]": item for name, item in extra.items()}
    prepared = {f"the prepared {name}": item for name, item in (*models.items(), *optimizers.items())}
    for name, value in (*_variables(), *named.items(), *prepared.items()):
        walk.add_variable(name, value)
    return walk.values


def _variables() -> Iterator[tuple[str, Any]]:
    """The variables of each function that has led to this call, and the globals of those that are the user's."""
    names: set[str] = set()
    for frame in _frames():
        own_globals = frame.f_globals if not frame.f_code.co_filename.startswith(_LIBRARIES) else {}
        for name, value in sorted((own_globals | dict(frame.f_locals)).items(), key=operator.itemgetter(0)):
            if name.startswith("__") or (name in names and name in own_globals and own_globals[name] is value):
                continue
            yield (f"{name} in {frame.f_code.co_name}" if name in names else name), value
            names.add(name)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and (module := frame.f_globals.get("__name__", "")) != "runpy":
        if not module.startswith("samestep."):
            yield frame
        frame = frame.f_back


@functools.cache
def _is_library(module: str) -> bool:
    if module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return file is None or file.startswith(_LIBRARIES) or module.partition(".")[0] == "samestep"


class _Walk:
    """Collects `values` from variables. An object that several of them reach is listed under the first."""

    def __init__(self, models: Collection[nn.Module], optimizers: Collection[Optimizer]) -> None:
        self.values: dict[str, Value] = {}
        self._prepared = {id(each) for each in (*optimizers, *(part for model in models for part in model.modules()))}
        # By memory, since a `state_dict` holds other objects. Under "zero" each worker has other parts of it.
        compared = [[*model.parameters()] for model in models], [optimizer.state for optimizer in optimizers]
        self._compared_elsewhere = {_memory(tensor) for tensor in tensors_in(compared)} - {0}
        self._seen: dict[int, Any] = {}  # Holding the objects keeps their ids from being used again.

    def add_variable(self, name: str, value: Any) -> None:
        pending = deque([(_Place(name), value)])
        for _ in range(_PARTS_OF_A_VARIABLE):
            if not pending:
                break
            place, value = pending.popleft()
            if not isinstance(value, int | float | str | None):
                if id(value) in self._seen or place.depth > _DEEPEST:
                    continue
                self._seen[id(value)] = value
            if isinstance(value, Tensor) and _memory(value) in self._compared_elsewhere:
                continue
            with suppress(Exception):  # An object that cannot be read, such as a meta tensor, must not end the run.
                if found := _read(value, place, name):
                    self.values[place.path] = found
                else:
                    pending.extend(self._parts(value, place))

    def _parts(self, value: Any, place: _Place) -> Iterator[tuple[_Place, Any]]:
        if isinstance(value, dict | list | tuple | deque | set):
            yield from _items(value, place)
        elif isinstance(value, nn.Module):
            yield from self._module_parts(value, place)
        elif id(value) in self._prepared:  # An optimizer, which may count outside its `state_dict`.
            public = {key: item for key, item in vars(value).items() if not key.startswith("_")}
            own = {key: item for key, item in public.items() if key not in ("state", "param_groups", "defaults")}
            yield from _attributes(own, replace(place, may_be_cache=True))
        elif isinstance(value, DataLoader | Dataset | Sampler):
            # Asking a loader for its state can start it, and what matters of a data set shows in its batches.
            yield from _attributes(vars(value), replace(place, may_be_cache=True, in_library=_from_library(value)))
        elif isinstance(value, FunctionType | GeneratorType | ModuleType | type):
            yield from _attributes(_held_by_code(value), place)
        elif isinstance(value, Optimizer) or not type(value).__module__.startswith("samestep."):
            if has_state := hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
                # A scheduler that is rebuilt at the right step has another `_step_count`, to no effect.
                state = {key: item for key, item in value.state_dict().items() if key != STEP_COUNT}
                yield from _attributes(state, replace(place, in_state=True))
            if not (has_state and _from_library(value)):
                yield from _attributes(_fields(value), replace(place, in_library=_from_library(value)))

    def _module_parts(self, module: nn.Module, place: _Place) -> Iterator[tuple[_Place, Any]]:
        tensors = dict(itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
        if id(module) in self._prepared:
            flags = {f"{name}.requires_grad": tensor.requires_grad for name, tensor in tensors.items()}
            yield from _attributes(flags, replace(place, in_state=True, may_be_cache=False))
        else:
            yield from _attributes(tensors, replace(place, in_state=True))
            tensors = {}
        yield from _attributes(dict(module.named_children()), place)
        own = {key: item for key, item in vars(module).items() if key not in _OF_EVERY_MODULE}
        yield from _attributes(tensors | own, replace(place, in_library=False, may_be_cache=True))


_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _memory(tensor: Tensor) -> int:
    """Where a tensor's storage starts, or 0 if it has none of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):
        return 0


def _from_library(value: Any) -> bool:
    return _is_library(type(value).__module__) and not isinstance(value, SimpleNamespace)


def _fields(value: Any) -> dict[str, Any]:
    slots = {slot: getattr(value, slot, None) for slot in getattr(type(value), "__slots__", ())}
    return slots | getattr(value, "__dict__", {})


def _attributes(attributes: Mapping[Any, Any], place: _Place) -> Iterator[tuple[_Place, Any]]:
    for name, item in list(attributes.items()):
        if not str(name).startswith("__"):
            yield place.inside(f".{name}"), item


def _items(container: Any, place: _Place) -> Iterator[tuple[_Place, Any]]:
    """A container's length and, unless it is a set, the items at both its ends."""
    yield replace(place.inside("'s length"), may_be_cache=True), len(container)
    if isinstance(container, set):
        return
    ends: tuple[Iterator[Any], Iterator[Any]]
    if isinstance(container, dict):
        ends = iter(container.items()), reversed(container.items())
    else:
        ends = enumerate(container), zip(range(len(container) - 1, -1, -1), reversed(container), strict=True)
    first = itertools.islice(ends[0], _ITEMS_AT_EACH_END)
    last = itertools.islice(ends[1], min(max(len(container) - _ITEMS_AT_EACH_END, 0), _ITEMS_AT_EACH_END))
    for number, (key, item) in enumerate(itertools.chain(first, last)):
        # Another key's repr may hold an address, or be a whole tensor.
        yield place.inside(f"[{key!r}]" if isinstance(key, int | str) else f"[key {number}]"), item


def _held_by_code(code: Any) -> Mapping[str, Any]:
    """The variables of one of the user's own closures, generator functions, modules or classes."""
    if isinstance(code, GeneratorType):
        frame = code.gi_frame
        return {} if frame is None or _is_library(frame.f_globals["__name__"]) else frame.f_locals
    if _is_library(code.__name__ if isinstance(code, ModuleType) else code.__module__):
        return {}
    if isinstance(code, FunctionType):
        return {**inspect.getclosurevars(code).nonlocals, **vars(code)}
    return vars(code)


def _read(value: Any, place: _Place, variable: str) -> Value | None:
    """The fingerprint of a value, or `None` if it is made of parts."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(np.array(value if value.size <= _WHOLE_UP_TO else value.flat[:: value.size >> 10]))
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.numel() == 1 and not is_dtensor(value)):
        value = value.item()
    in_state = place.in_state and not place.may_be_cache
    if isinstance(value, Tensor) and not is_dtensor(value):
        if in_state:
            return Value(variable, "state", tensor_digest(value), tensor_sample(value))
        return Value(variable, "plain" if place.may_be_cache else "tensor", tensor_digest(value))
    if isinstance(value, _GENERATORS):
        return Value(variable, "plain" if place.may_be_cache else "generator", f"generator {_generator_crc(value)}")
    if isinstance(value, _COUNTING_ITERATORS):
        value = f"an iterator with {operator.length_hint(value)} left"
    if not isinstance(value, int | float | str | itertools.count | None) or (place.in_library and not in_state):
        return None
    text = repr(value) if not isinstance(value, str) or len(value) < 80 else f"text {zlib.crc32(ascii(value).encode())}"
    sample = np.array([value], np.float64) if in_state and isinstance(value, float) else None
    return Value(variable, "state" if in_state else "plain", text, sample)


def _generator_crc(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return tensor_checksum(generator.get_state())
    return zlib.crc32(pickle.dumps(generator))
