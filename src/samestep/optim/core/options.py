"""Checks of a param group's options. Where torch refuses the same mistake, the message starts with torch's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.kernels.backends import BACKENDS
from samestep.optim.core.state import STATE_DTYPES, State

_LABELS = {"lr": "learning rate", "eps": "epsilon value"}


def check_not_negative(group: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        value = group[key]
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"Tensor {key} must be 1-element, got shape {tuple(value.shape)}")
        if _readable(value) and not value >= 0:
            raise ValueError(f"Invalid {_LABELS.get(key, f'{key} value')}: {value}. Pass {key}=0 or more")


def check_betas(group: Mapping[str, Any]) -> None:
    betas = group["betas"]
    if len(betas) != 2:
        raise ValueError(f"betas must be two numbers, got {betas}")
    for index, beta in enumerate(betas):
        if isinstance(beta, Tensor) and beta.numel() != 1:
            raise ValueError(f"Tensor betas[{index}] must be 1-element, got shape {tuple(beta.shape)}")
        if _readable(beta) and not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}. It must be at least 0 and below 1")


def check_common(group: Mapping[str, Any], states: tuple[State, ...]) -> None:
    check_not_negative(group, *(key for key in ("lr", "eps", "weight_decay") if key in group))
    state_dtype = group["state_dtype"]
    if isinstance(state_dtype, Mapping):
        names = sorted({state.chosen_as or state.name for state in states})
        if unknown := [name for name in state_dtype if name not in names]:
            raise ValueError(f"state_dtype names {unknown}, but this optimizer's states are {names}")
    for dtype in state_dtype.values() if isinstance(state_dtype, Mapping) else [state_dtype]:
        if not isinstance(dtype, torch.dtype) or dtype not in STATE_DTYPES:
            raise ValueError(
                f"state_dtype must be one of {STATE_DTYPES}, or a dict of them by state name: got {dtype!r}"
            )
    if group["master_bits"] not in (32, 24, 16):
        raise ValueError(f"master_bits must be 32, 24 or 16, got {group['master_bits']!r}")
    if group["backend"] not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {group['backend']!r}")
    # These choose among torch's implementations and change nothing here, but a saved state takes them back to torch.
    if group.get("fused") and group.get("foreach"):
        raise RuntimeError("`fused` and `foreach` cannot be `True` together. Leave both out: every step is fused")


def _readable(value: Any) -> bool:
    """Reading a tensor on a GPU would wait for it, and would fail while a CUDA graph is captured."""
    return not isinstance(value, Tensor) or value.is_cpu
