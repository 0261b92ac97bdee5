"""What a dataset holds, found through its attributes: no sample is fetched, and none of its code runs."""

import functools
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from samestep.data.sketches import attributes, part_sketches, sketch, spread

_MOST_HELD = 1000
_FEW = 16  # A longer list is taken for data, and a shorter one for settings or transforms.

OwnGenerator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator


@dataclass(frozen=True)
class Holdings:
    """Sketches of a dataset, to compare with another worker's, another loader's or a stored run's."""

    length: int | None
    everything: int
    """Of all that it can reach, settings and global variables included, except for generators."""
    tables: dict[str, list[int]]
    """The length and the sketch of each of `tables_in` it."""

    @classmethod
    def of(cls, dataset: Any) -> "Holdings":
        everything: list[int] = []
        tables = {}
        # A dataset can hold anything, and a check must not be what ends a run.
        for _, value in held_by(dataset):
            with suppress(Exception):
                everything += _contents(value)
        for path, table in tables_in(dataset).items():
            with suppress(Exception):
                tables[path] = [len(table), sketch(_rows(table), any_folder=True)]
        return cls(length_of(dataset), sketch(hash(tuple(everything))), tables)

    @property
    def identity(self) -> int:
        """The same for two datasets over the same rows, whatever their transforms."""
        return sketch([self.length, sorted(map(tuple, self.tables.values())) or self.everything])

    def changed_tables(self, other: dict[str, list[int]]) -> list[str]:
        """Where both have a table of the same length, with other contents."""
        common = (path for path, (length, _) in self.tables.items() if path in other and other[path][0] == length)
        return [path for path in common if other[path] != self.tables[path]]


def length_of(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


def held_by(dataset: Any, *, through_code: bool = True) -> Iterator[tuple[str, Any]]:
    """The dataset and what it holds, the nearest first, each with its path. `through_code` adds what its code names."""
    pending = deque([("dataset", dataset)])
    seen: dict[int, Any] = {}
    if through_code:
        pending += [("code", method) for method in _reading_methods(dataset)]
    while pending and len(seen) < _MOST_HELD:
        path, value = pending.popleft()
        if type(value) in (str, int, float) or id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            with suppress(Exception):
                pending += [(f"{path}.{name}", part) for name, part in _parts(value, through_code).items()]


def tables_in(dataset: Any) -> dict[str, Any]:
    """The arrays, long lists and tables among its attributes, by their paths. A cache may start out as anything."""
    found, shortest = {}, min(length_of(dataset) or _FEW, _FEW)
    for path, value in held_by(dataset, through_code=False):
        with suppress(Exception):
            if _is_table(value) and len(value) >= shortest and "cache" not in path.lower():
                found[path] = value
    return found


def own_generators(dataset: Any) -> list[Any]:
    """The generators that the dataset holds, or that its code names."""
    return _generators_among(value for _, value in held_by(dataset))


def generators_in_reach(dataset: Any) -> list[Any]:
    """Its own generators, and those of every module that a part of it comes from."""
    held = [value for _, value in held_by(dataset)]
    names = {value.__module__ if type(value) is FunctionType else type(value).__module__ for value in held}
    modules = [vars(sys.modules[name]) for name in names if name in sys.modules]
    return _generators_among([*held, *(value for module in modules for value in list(module.values()))])


def _generators_among(values: Iterable[Any]) -> list[Any]:
    found = {id(value): value for value in values if issubclass(type(value), OwnGenerator)}
    return [generator for generator in found.values() if not isinstance(generator, random.SystemRandom)]


def state_of(generator: OwnGenerator) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state()


def mentions(dataset: Any, word: str) -> bool:
    """Whether a name or a string in the code that reads samples has `word` in it."""
    codes = [value.__code__ for _, value in held_by(dataset) if type(value) is FunctionType]
    names = (name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str))
    return any(word in name.lower() for name in names if name.isidentifier())


def _reading_methods(dataset: Any) -> list[FunctionType]:
    methods = (getattr(type(dataset), name, None) for name in ("__getitem__", "__getitems__", "__iter__"))
    return [method for method in methods if isinstance(method, FunctionType)]


def _parts(value: Any, through_code: bool) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(spread(value, _FEW))) if len(value) <= _FEW or _holds_datasets(value) else {}
    if isinstance(value, dict):
        return {key: item for key, item in islice(dict.items(value), 4 * _FEW) if isinstance(key, str | int)}
    if isinstance(value, FunctionType | MethodType | BuiltinMethodType | functools.partial):
        return _named_by(value) if through_code else {}
    return {} if _is_table(value) or isinstance(value, OwnGenerator) else attributes(value)


def _holds_datasets(items: list[Any] | tuple[Any, ...]) -> bool:
    return isinstance(items[0], torch.utils.data.Dataset)


def _named_by(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        return {"function": function.func, "arguments": function.args, **function.keywords}
    if not isinstance(function, FunctionType):
        return {"self": function.__self__, "function": getattr(function, "__func__", None)}
    found = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    # Following a library's functions would lead through all of it.
    return {
        name: value
        for name, value in found.items()
        if not isinstance(value, ModuleType) and not _is_foreign(value, function)
    }


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_table(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return not isinstance(value, torch.nn.Parameter) and value.ndim > 0 and not getattr(value, "is_nested", False)
    if _library(value) in ("pyarrow", "pandas"):
        return hasattr(value, "take") and hasattr(value, "__len__")
    return type(value) in (list, tuple, range)


def _contents(value: Any) -> list[int]:
    """Nothing for a container or an object, whose parts have their own turns."""
    if _is_table(value):
        return part_sketches(_rows(value))
    return part_sketches(value) if isinstance(value, str | bytes | int | float | np.generic | PurePath) else []


def _rows(table: Any) -> Any:
    """A table in a form that `sketch` can see into."""
    if _library(table) == "pyarrow":
        return [table.slice(row, 1).to_pylist() for row in spread(range(len(table)), _FEW)]
    if _library(table) == "pandas":
        return table.take(list(spread(range(len(table)), _FEW))).to_numpy().tolist()
    return table


def _is_foreign(value: Any, function: FunctionType) -> bool:
    return isinstance(value, FunctionType) and value.__globals__ is not function.__globals__
