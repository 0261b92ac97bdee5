"""What a model is made of at one moment, from which a twin of it can be built later."""

import operator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.keeper import words_of
from samestep.checkpoint.settings import attributes_of, is_data
from samestep.tensors import is_dtensor
from samestep.torch_private import BUFFERS, PARAMETERS, STATE_DICT_PRE_HOOKS, SUBMODULES, local_shard

_SCALARS = frozenset({bool, int, float, str, type(None)})
_TABLES = (PARAMETERS, BUFFERS, SUBMODULES)


class Survey:
    """Walking a model is slow, so one survey serves from step to step for as long as it `is_current`."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        if any(isinstance(each, torch.jit.ScriptModule) for each in modules):
            raise TypeError("a TorchScript module keeps its state where it cannot be copied")
        self._model = model
        self._fields = {each: vars(each) | {name: dict(vars(each)[name]) for name in _TABLES} for each in modules}
        self._tables = [table for each in modules for table in (vars(each), *map(vars(each).get, _TABLES))]
        self.parameters: list[Tensor] = list(model.parameters())
        self.words = words_of(self.parameters)
        self._memory = [local_shard(each) if is_dtensor(each) else each for each in self.parameters]
        self._values, self._addresses = self._values_now(), list(map(Tensor.data_ptr, self._memory))
        found = {each: (changeable(each), self._fields[each][BUFFERS]) for each in modules}
        self._having = [each for each in modules if any(found[each])]
        self.changeable = [found[each] for each in self._having]
        """For the modules that have any: their attributes that can change without being set anew, and buffers."""
        self.has_own_state = any(map(_has_own_state, modules))
        """Whether its `state_dict` may read what a twin shares with it."""

    def is_current(self) -> bool:
        values = self._values_now()
        is_alike = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_alike and list(map(Tensor.data_ptr, self._memory)) == self._addresses

    def twin(self, changeable: list[tuple[dict[str, Any], dict[str, Any]]]) -> nn.Module:
        """The model as it was, on its own parameters and these copies of what is `changeable`."""
        twins: dict[Any, Any] = {module: object.__new__(type(module)) for module in self._fields}
        for module, fields in self._fields.items():
            # FSDP's hook would reshard the model itself, under the feet of its forward pass.
            hooks = {key: hook for key, hook in fields[STATE_DICT_PRE_HOOKS].items() if not _is_fsdps(hook)}
            submodules = {name: twins.get(each) for name, each in fields[SUBMODULES].items()}
            vars(twins[module]).update(fields | {SUBMODULES: submodules, STATE_DICT_PRE_HOOKS: hooks})
        for module, (attributes, buffers) in zip(self._having, changeable, strict=True):
            vars(twins[module]).update(attributes | {BUFFERS: buffers})
        return twins[self._model]

    def _values_now(self) -> list[Any]:
        return list(chain.from_iterable(table.values() for table in self._tables if table))


def changeable(item: Any) -> dict[str, Any]:
    """The attributes of a module or an optimizer that can change without being set anew."""
    return {name: each for name, each in attributes_of(item).items() if not (_is_fixed(each) or is_data(each))}


def _is_fixed(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is tuple and all(map(_is_fixed, value)))


def _has_own_state(module: nn.Module) -> bool:
    methods = ("state_dict", "get_extra_state")
    return any(name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)


def _is_fsdps(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
