"""Sees that 16-bit weights lose nothing: neither the low bits that they began with, nor small updates."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samestep.optim.core import shards
from samestep.optim.core.base import BaseOptimizer
from samestep.optim.core.state import HALF_DTYPES, REST, Storage
from samestep.precision import Precision, parameters_to_round
from samestep.reporting import warn
from samestep.tensors import fingerprint
from samestep.weights.bits import rest_of

# Other libraries' optimizers name the option that protects 16-bit weights with one of these words.
_PROTECTIONS = ("kahan", "stochastic_round", "master")


class MasterBits:
    """Holds the low bits that `"bf16-true"` rounds away, on the host, from `prepare_model` until the first update.

    Then it gives them to the optimizers. Not before, since the script may still freeze a parameter, or load other
    weights or a checkpoint. A worker holds those of its own shard alone.
    """

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._rests: dict[Tensor, tuple[Tensor, int]] = {}  # each with the fingerprint of its weight
        self._optimizers: list[BaseOptimizer] = []

    def unrounded(self, model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
        """The values that are about to be rounded. By module and name, since FSDP replaces the parameters."""
        to_round = parameters_to_round(model) if self._precision.rounds_weights else ()
        return {(module, name): p.data for module, name, p in to_round if p.requires_grad and not p.is_meta}

    def keep(self, unrounded: dict[tuple[nn.Module, str], Tensor], loaded: Mapping[Tensor, Tensor | None]) -> None:
        """Once the model is prepared. It empties `unrounded`. `loaded` has the rests of weights from elsewhere."""
        rests = dict(loaded)
        while unrounded:
            place, whole = unrounded.popitem()
            if (parameter := getattr(*place)) not in rests:
                rests[parameter] = rest_of(shards.owned(whole, parameter, None), shards.local(parameter))
        for parameter, rest in rests.items():
            if rest is not None:
                self._rests[parameter] = rest, fingerprint(shards.local(parameter))

    def still_current(self) -> dict[Tensor, Tensor]:
        """The rests of the parameters that still train and have not been written to. All workers call this together."""
        found = {parameter: kept for parameter, kept in self._rests.items() if parameter.requires_grad}
        if not found:
            return {}
        # By value, since a write through `.data` leaves no other trace. Under FSDP, each worker sees only its shard.
        changed = [fingerprint(shards.local(parameter)) != mark for parameter, (_, mark) in found.items()]
        votes = torch.tensor(changed, dtype=torch.float32, device=next(iter(found)).device)
        counts = shards.add_up_shards(votes, list(found)).tolist()
        pairs = zip(found.items(), counts, strict=True)
        return {parameter: rest for (parameter, (rest, _)), count in pairs if not count}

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
            self._rests.clear()

    def _before_update(self, *_: Any) -> None:
        if self._rests:
            self._hand_over()

    @torch.no_grad()
    def _hand_over(self) -> None:
        rests = self.still_current()
        self._rests.clear()
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"] if group["master_bits"] > 16 else ():
                    rest, rows = rests.pop(parameter, None), optimizer.rows.get(parameter)
                    if rest is not None and (rows is None or len(rows)):
                        _write_rest(optimizer._conformed(group, parameter), shards.own_rows(rest, rows))


def _write_rest(storage: Storage, bits: Tensor) -> None:
    """Unlike `Storage.write_weight` it leaves the weight alone, of which other workers may hold copies."""
    if REST in storage.values:
        rest = shards.local(storage.values[REST])
        rest.copy_(bits if rest.dtype == torch.int16 else ((bits.int() + 2**7) >> 8).clamp(max=2**7 - 1))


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
