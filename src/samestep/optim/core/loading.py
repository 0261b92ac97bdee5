"""Checks of one parameter's loaded state."""

from torch import Tensor

from samestep.optim.core.protocol import Group
from samestep.optim.core.state import State, Storage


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
