"""Loads an optimizer's state. torch would cast it to the parameter's type, destroying int8 codes and master bits."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep import torch_private
from samestep.optim import shards
from samestep.optim.protocol import Group
from samestep.optim.state import REST, State, Storage

if TYPE_CHECKING:
    from samestep.optim.base import BaseOptimizer


def name_of(group: Group, storage: Storage) -> str:
    names = dict(zip(map(id, group["params"]), group.get("param_names", ()), strict=False))
    return f"parameter {names.get(id(storage.param), storage.seed)!r}"


def check_values(storage: Storage, states: tuple[State, ...], *, required: tuple[str, ...]) -> None:
    """Raises unless the values are sound, and hold the required keys or states in some format."""
    storage.check(states)
    for name in required:
        if name not in storage.values and name + "_root" not in storage.values:
            raise ValueError(f"{name!r} is missing from {list(storage.values)}")
    step = storage.values.get("step", 0)
    if not (step.numel() == 1 if isinstance(step, Tensor) else isinstance(step, int | float)):
        raise ValueError(f"'step' must be one number, got {step!r}")


def load(optimizer: "BaseOptimizer", state_dict: dict[str, Any], overrides: Mapping[str, Any] | None) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected what an optimizer's state_dict() returns, got a {type(state_dict).__name__}")
    state_dict = dict(state_dict)
    for pre_hook in torch_private.load_pre_hooks(optimizer):
        if (replaced := pre_hook(optimizer, state_dict)) is not None:
            state_dict = replaced
    optimizer._check_overrides(overrides)
    groups = _groups(optimizer, state_dict, overrides or {})

    state: defaultdict[Any, Any] = defaultdict(dict)
    unclaimed, storages = dict(state_dict["state"]), []
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        for param, key in zip(group["params"], saved["params"], strict=True):
            if (values := unclaimed.pop(key, None)) and optimizer.rows.get(param, True):
                storage = optimizer._storage(group, param, _owned_values(optimizer, param, values))
                try:
                    optimizer._check_loaded(group, storage)
                except ValueError as error:
                    raise ValueError(
                        f"cannot load the state of {name_of(group, storage)} into {type(optimizer).__name__}: {error}. "
                        "It must come from the same kind of optimizer, with the same parameters in the same order"
                    ) from None
                storages.append((group, storage))
    with torch.no_grad():
        for group, storage in storages:
            optimizer._conform(group, storage, copy=True)
            state[storage.param] = storage.values
    # As in torch, what belongs to no parameter is kept as it is.
    state.update(copy.deepcopy(unclaimed))

    optimizer.state, optimizer.param_groups = state, groups
    optimizer._forget_plans()
    for post_hook in torch_private.load_post_hooks(optimizer):
        post_hook(optimizer)


def _groups(optimizer: "BaseOptimizer", state_dict: dict[str, Any], overrides: Mapping[str, Any]) -> list[Group]:
    kind = type(optimizer).__name__
    if missing := [key for key in ("state", "param_groups") if key not in state_dict]:
        raise ValueError(f"the state has no {missing}: pass what an optimizer's state_dict() returned")
    if (count := len(state_dict["param_groups"])) != len(optimizer.param_groups):
        raise ValueError(
            f"loaded state dict has a different number of parameter groups: {count}, "
            f"but this {kind} has {len(optimizer.param_groups)}"
        )
    groups = []
    for index, (current, saved) in enumerate(zip(optimizer.param_groups, state_dict["param_groups"], strict=True)):
        if len(saved["params"]) != len(current["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of optimizer's group: "
                f"group {index} has {len(saved['params'])} parameters, but here {len(current['params'])}"
            )
        # torch.distributed.checkpoint drops the options of a group with no parameters.
        if current["params"] and (missing := [key for key in optimizer.telling_options if key not in saved]):
            raise ValueError(f"the state is from another kind of optimizer than {kind}: group {index} has no {missing}")
        group = optimizer._merged_group(current, copy.deepcopy(saved)) | {"params": current["params"]} | dict(overrides)
        (optimizer._check_group if "lr" in overrides else optimizer._recheck_group)(group)
        groups.append(group)
    return groups


def _owned_values(optimizer: "BaseOptimizer", param: Tensor, values: Mapping[str, Any]) -> dict[str, Any]:
    """This worker's part of each value. The optimizer's own tensors are copied later, once they are checked."""
    own = {"step", REST, *(key for state in optimizer.all_states for key in state.keys)}
    result = {}
    for key, value in values.items():
        if key not in own:
            result[key] = copy.deepcopy(value)
        elif isinstance(value, Tensor):
            value = value.detach() if value.layout == torch.strided else value.to_dense()
            whole = key != "step" and value.dim() and param.dim() and len(value) == len(param)
            if whole and (value.shape == param.shape or key.endswith("_scale")):
                value = shards.owned(value, param, optimizer.rows.get(param))
            result[key] = value
        elif value is not None:
            result[key] = value
    return result
