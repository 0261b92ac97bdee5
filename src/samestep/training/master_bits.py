"""Sees that 16-bit weights lose nothing: neither the low bits that they began with, nor small updates."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samestep.optim.core import shards
from samestep.optim.core.base import BaseOptimizer
from samestep.optim.core.state import HALF_DTYPES, REST, Storage
from samestep.precision import Precision, parameters_to_round
from samestep.reporting import warn

# Other libraries' optimizers name the option that protects 16-bit weights with one of these words.
_PROTECTIONS = ("kahan", "stochastic_round", "master")


class MasterBits:
    """Holds the weights that `"bf16-true"` rounds, on the host, from `prepare_model` until the first update.

    Then it gives their low bits to the optimizers and lets go of them. Not before, since the script may still freeze
    a parameter, or load other weights or a checkpoint.
    """

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        # By module and name, since FSDP replaces the parameters themselves.
        self._unrounded: dict[tuple[nn.Module, str], Tensor] = {}
        self._optimizers: list[BaseOptimizer] = []

    def keep(self, model: nn.Module) -> None:
        """Call it before the model is rounded."""
        if self._precision.rounds_weights:
            for module, name, parameter in parameters_to_round(model):
                if parameter.requires_grad:
                    self._unrounded[module, name] = parameter.data.cpu()

    def watch(self, optimizer: Optimizer) -> None:
        """One of ours gets the low bits at the first update. Any other is warned of if it has 16-bit weights."""
        if not isinstance(optimizer, BaseOptimizer):
            check = _RoundingCheck()
            check(optimizer)
            optimizer.register_step_pre_hook(check)  # For layers that are unfrozen or added later.
        elif self._precision.rounds_weights:
            self._optimizers.append(optimizer)
            optimizer.register_step_pre_hook(self._before_update)
            optimizer.register_load_state_dict_post_hook(self._after_load)

    def _after_load(self, optimizer: Optimizer) -> None:
        if any(optimizer.state.values()):  # The stored run is past its first update, and has its own bits.
            self._unrounded.clear()

    def _before_update(self, *_: Any) -> None:
        if self._unrounded:
            self._hand_over()

    @torch.no_grad()
    def _hand_over(self) -> None:
        unrounded = self._still_current()
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"] if group["master_bits"] > 16 else ():
                    whole = unrounded.pop(parameter, None)
                    rows = optimizer.rows.get(parameter)
                    if whole is not None and (rows is None or len(rows)):
                        _write_rest(optimizer._conformed(group, parameter), shards.owned(whole, parameter, rows))

    def _still_current(self) -> dict[Tensor, Tensor]:
        """Empties the store. Returns what it held for each parameter that still trains and has not been written to."""
        found: dict[Tensor, Tensor] = {}
        for (module, name), whole in self._unrounded.items():
            parameter = dict(module.named_parameters(recurse=False)).get(name)
            if parameter is not None and parameter.requires_grad and parameter.shape == whole.shape:
                found[parameter] = whole
        self._unrounded.clear()
        if not found:
            return found
        # By value, since a write through `.data` leaves no other trace. Under FSDP, each worker sees only its shard.
        changed = [
            not torch.equal(shards.local(parameter).cpu(), shards.owned(whole, parameter, None).bfloat16())
            for parameter, whole in found.items()
        ]
        votes = torch.tensor(changed, dtype=torch.float32, device=next(iter(found)).device)
        counts = shards.add_up_shards(votes, list(found)).tolist()
        return {parameter: whole for (parameter, whole), count in zip(found.items(), counts, strict=True) if not count}


def _write_rest(storage: Storage, unrounded: Tensor) -> None:
    """Unlike `Storage.write_weight` it leaves the weight alone, of which other workers may hold copies."""
    if REST not in storage.values:
        return
    unrounded = unrounded.to(storage.weight.device, torch.float32)
    # Exactly half a spacing upwards does not fit in int16, and loses float32's last bit.
    bits = (unrounded.view(torch.int32) - storage.weight.float().view(torch.int32)).clamp(max=2**15 - 1)
    rest = shards.local(storage.values[REST])
    rest.copy_(bits if rest.dtype == torch.int16 else ((bits + 2**7) >> 8).clamp(max=2**7 - 1))


class _RoundingCheck:
    """Warns, once, of an optimizer that is not ours and trains 16-bit weights."""

    def __init__(self) -> None:
        self._warned = False

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        for group in () if self._warned else optimizer.param_groups:
            narrow = [each for each in group["params"] if each.dtype in HALF_DTYPES and each.requires_grad]
            if narrow and not _protects_weights(vars(optimizer) | group):
                self._warned = True
                warn(
                    f"{type(optimizer).__name__} trains {len(narrow)} parameter(s) that are stored in "
                    f"{narrow[0].dtype}, so it will round small updates away and most weights may never move: load "
                    "the model in float32 (for transformers, from_pretrained(..., dtype=torch.float32)), or use an "
                    "optimizer from samestep.optim, which keeps the lost bits"
                )
                return


def _protects_weights(options: dict[str, Any]) -> bool:
    return any(value is True and any(word in key for word in _PROTECTIONS) for key, value in options.items())
