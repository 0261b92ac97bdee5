"""The optimizers that an engine has prepared."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samestep.optim.core.driven import Driven, parameters_of
from samestep.parallel.sharding import Sharding
from samestep.parallel.strategy import Strategy
from samestep.parallel.sums import mask_of
from samestep.scalars import Flag, Scalar

Adopt = Callable[[Sequence[Tensor]], None]
_PLAIN_OPTIONS = (float, int, str, torch.dtype, Number)
_HOW_IT_IS_COMPUTED = {"backend", "foreach", "fused", "capturable"}
# Beside these, an optimizer that we do not know may keep statistics of the run in its groups.
_OF_ANY_OPTIMIZER = {"lr", "weight_decay"}


class Prepared:
    """One prepared optimizer: its place in the shard plan, and a guard against stepping it directly."""

    def __init__(self, driven: Driven, name: str, sharding: Sharding, adopt: Adopt, in_backward: bool) -> None:
        """`adopt` is told of the parameters that the optimizer has, and later of those that it gains."""
        self.driven, self.name, self.in_backward = driven, name, in_backward
        self.indices: list[int] = []
        self.mask = 0
        """Its parameters, unless it absorbs their gradients."""
        self.updates_begun = 0
        self._sharding, self._adopt = sharding, adopt
        self._listed: list[int] = []
        self._adopted: set[Tensor] = set()
        self._stepping = False
        self.refresh()
        driven.optimizer.register_step_pre_hook(partial(_refuse_direct_step, weakref.ref(self)))
        driven.optimizer.register_load_state_dict_pre_hook(partial(_refresh, weakref.ref(self)), prepend=True)

    def refresh(self) -> None:
        """Takes note of parameters that were added or removed since the last call."""
        listed, index = parameters_of(self.driven.optimizer), self._sharding.index
        if list(map(id, listed)) == self._listed:
            return
        if foreign := [parameter for parameter in listed if parameter not in index]:
            raise ValueError(
                f"{len(foreign)} of the optimizer's {len(listed)} parameters (the first has shape "
                f"{tuple(foreign[0].shape)}) belong to no prepared model: call engine.prepare_model first, on every "
                "module that has parameters, and build the optimizer from the model that it returns"
            )
        parameters = list(dict.fromkeys(listed))
        self._adopt([parameter for parameter in parameters if parameter not in self._adopted])
        self._adopted.update(parameters)
        self.indices, self._listed = [index[parameter] for parameter in parameters], list(map(id, listed))
        self.mask = 0 if self.driven.absorbs_gradients else mask_of(self.indices)

    def step(self, gradients: Mapping[Tensor, Tensor], scale: Scalar, skipped: Flag) -> None:
        with self.stepping():
            self.driven.step(gradients, scale, skipped)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.updates_begun += 1
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False

    def settings(self, read_devices: bool) -> dict[str, str]:
        """All that must be alike on the workers for its next update to be, by a name for the user."""
        # A foreign optimizer that sees a part of the parameters may note statistics of that part in its groups.
        keeps_notes = not self.driven.works_by_tensor and self._has_owners()
        keys = _OF_ANY_OPTIMIZER if keeps_notes else self._keys()
        return self._options(keys, read_devices) | self._beside_groups(read_devices)

    def hyperparameters(self) -> dict[str, str]:
        """The settings that decide what an update is, and not how it is computed. It waits for no device."""
        if not self.driven.works_by_tensor:
            return self._options(_OF_ANY_OPTIMIZER, False)
        return self._options(self._keys() - _HOW_IT_IS_COMPUTED, False) | self._beside_groups(False)

    def _keys(self) -> set[str]:
        return {key for group in self.driven.optimizer.param_groups for key in group} - {"params", "param_names"}

    def _options(self, keys: set[str], read_devices: bool) -> dict[str, str]:
        return {
            f"{key} in param group {number} of {self.name!r}": text
            for number, group in enumerate(self.driven.optimizer.param_groups)
            for key, value in group.items()
            if key in keys and (text := _text(value, read_devices)) is not None
        }

    def _beside_groups(self, read_devices: bool) -> dict[str, str]:
        settings = {
            f"{key} of {self.name!r}": text
            for key, value in (("max_grad_norm", self.driven.max_grad_norm), ("gradient factor", self.driven.factor))
            if (text := _text(value, read_devices)) is not None
        }
        return settings | {f"the set of parameters of {self.name!r}": f"#{hash(tuple(self.indices)) % 2**32:x}"}

    def _has_owners(self) -> bool:
        entries = self._sharding.plan.entries
        return any(entries[index].owned is not None for index in self.indices)


def updates_begun(optimizers: Collection[Prepared]) -> int | None:
    """By all of them. None if one changes its state in every backward pass."""
    if any(each.driven.absorbs_gradients for each in optimizers):
        return None
    return sum(each.updates_begun for each in optimizers)


def check_optimizer(
    driven: Driven,
    strategy: Strategy,
    shard_state: bool | None,
    in_backward: bool,
    has_dynamic_scale: bool,
    others: Collection[Prepared],
) -> None:
    """Refuses an optimizer that cannot work with the engine's settings, before anything is changed."""
    for name, value, allowed in (("shard_state", shard_state, bool | None), ("in_backward", in_backward, bool)):
        if not isinstance(value, allowed):
            raise ValueError(f"{name}={value!r} must be True or False")
    any_absorbs = driven.absorbs_gradients or any(each.driven.absorbs_gradients for each in others)
    any_in_backward = in_backward or any(each.in_backward for each in others)
    needing_gradients = {
        "bitwise=True": strategy.settings.bitwise,
        "a dynamic loss scale": has_dynamic_scale,
        f"strategy={strategy.name!r}": not strategy.takes_combined_accum,
        "in_backward=True": any_in_backward,
    }
    for obstacle in (obstacle for obstacle, present in needing_gradients.items() if present and any_absorbs):
        raise ValueError(f"combined_accum keeps no gradient, which {obstacle} needs: drop one of the two")
    if in_backward and not strategy.takes_in_backward:
        raise ValueError(
            f"in_backward=True does not work under strategy={strategy.name!r}, which holds only a shard of each "
            "gradient anyway: leave it out, or use 'ddp' or 'zero'"
        )
    if in_backward and not driven.updates_in_parts:
        raise ValueError(
            f"in_backward=True updates a few parameters at a time, and {type(driven.optimizer).__name__}'s own step is "
            "not known to allow that: use an optimizer from samestep.optim or torch.optim, or leave in_backward out"
        )
    strategy.check_optimizer(driven, shard_state)


def _text(value: Any, read_devices: bool) -> str | None:
    """An option in words that are equal on all workers if it is. `None` for one that cannot be compared so."""
    if value is None or isinstance(value, _PLAIN_OPTIONS):
        return str(value)
    if isinstance(value, Tensor):
        return (
            str(value.tolist())
            if type(value) is Tensor and value.numel() < 8 and (value.is_cpu or read_devices)
            else None
        )
    if isinstance(value, list | tuple):
        return str([_text(each, read_devices) for each in value])
    return None


def _refresh(owner: "weakref.ref[Prepared]", optimizer: Optimizer, state: Any) -> None:
    if (prepared := owner()) is not None:
        prepared.refresh()


def _refuse_direct_step(owner: "weakref.ref[Prepared]", optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    prepared = owner()
    if prepared is not None and not prepared._stepping:
        raise RuntimeError(
            "optimizer.step() was called on a prepared optimizer, whose gradients are still one worker's scaled sums: "
            "call engine.step(optimizer) instead"
        )
