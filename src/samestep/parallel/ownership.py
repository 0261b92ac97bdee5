"""Gives each parameter's update, and so its optimizer state, to one worker, or its rows to several."""

from typing import Any

import torch
from torch.optim import Optimizer

from samestep.nested import map_leaves
from samestep.optim.matrix.division import owners
from samestep.parallel.flat import broadcast
from samestep.parallel.strategy import follows_rows, parameters_of, saved_parameters
from samestep.tensors import row_count
from samestep.workers.group import Workers, worker_range

_WORTH_CUTTING = 4096  # elements for each worker


def _joined(values: list[Any], rows: int) -> Any:
    """One piece of state from its holders' parts, of which the first has this many rows."""
    if follows_rows(values[0], rows):
        return torch.cat(values)
    if len(values) > 1 and isinstance(values[0], dict):
        return {key: item for value in values for key, item in value.items()}
    return values[0]


class Ownership:
    """Who updates which rows. Every worker has all weights and all reduced gradients."""

    def __init__(self, workers: Workers, rows: dict[torch.Tensor, range]) -> None:
        self._workers = workers
        self._rows = rows
        self._owners: dict[torch.Tensor, dict[int, range]] = {}
        self._divided: dict[Optimizer, set[torch.Tensor]] = {}
        self._updated: list[torch.Tensor] = []

    def __contains__(self, optimizer: Optimizer) -> bool:
        return optimizer in self._divided

    def divide(self, optimizer: Optimizer) -> None:
        """Shares out those of the optimizer's parameters that are new to it, and drops the others' state."""
        known = self._divided.get(optimizer, set())
        new = [parameter for parameter in dict.fromkeys(parameters_of(optimizer)) if parameter not in known]
        if any(parameter in self._owners for parameter in new):
            raise ValueError("two optimizers with sharded state hold the same parameter: give each parameter to one")
        if hasattr(optimizer, "divide"):
            by_rank = optimizer.divide(self._workers.world_size)
            for parameter in new:
                holders = ((rank, rows) for rank, rows in enumerate(by_rank[parameter]) if rows)
                self._owners[parameter] = dict(sorted(holders, key=lambda holder: holder[1].start))
        else:
            self._divide_by_size(new, getattr(optimizer, "elementwise", False))
        own = {parameter: self._owners[parameter].get(self._workers.rank, range(0)) for parameter in new}
        self._rows.update(own)
        if hasattr(optimizer, "rows"):
            optimizer.rows.update(own)
        for parameter in new:
            if (values := self._own_part(parameter, optimizer.state.pop(parameter, None))) is not None:
                optimizer.state[parameter] = map_leaves(torch.clone, values, torch.is_tensor)
        if optimizer not in self._divided:
            optimizer.register_load_state_dict_pre_hook(self._keep_own)
        self._divided[optimizer] = known | set(new)

    def before_update(self, optimizer: Optimizer) -> None:
        self._updated = [p for p in dict.fromkeys(parameters_of(optimizer)) if p.grad is not None]
        for parameter in self._updated:
            if not self._rows[parameter]:
                parameter.grad = None

    def after_update(self) -> None:
        for rank in range(self._workers.world_size):
            owned = ((p.detach(), self._owners[p][rank]) for p in self._updated if rank in self._owners[p])
            broadcast([p[rows.start : rows.stop] if p.ndim else p for p, rows in owned], source=rank)
        self._updated = []

    def gather(self, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's whole `state_dict`, with its state on the CPU."""
        own = optimizer.state_dict()
        parts = self._workers.exchange(
            "engine.full_state_dict", map_leaves(torch.Tensor.cpu, own["state"], torch.is_tensor)
        )
        state = {}
        for key, parameter in saved_parameters(optimizer, own).items():
            holders = self._owners[parameter]
            if pieces := [parts[rank][key] for rank in holders if key in parts[rank]]:
                rows = len(next(iter(holders.values()))) if len(holders) > 1 else -1
                state[key] = {name: _joined([piece[name] for piece in pieces], rows) for name in pieces[0]}
        return own | {"state": state}

    def _divide_by_size(self, new: list[torch.Tensor], elementwise: bool) -> None:
        world_size = self._workers.world_size
        cut = {parameter for parameter in new if elementwise and self._cuts(parameter)}
        for parameter in cut:
            self._owners[parameter] = {r: worker_range(len(parameter), r, world_size) for r in range(world_size)}
        # Frozen ones apart, or they would leave some workers all the state that is really there.
        for trainable in (True, False):
            whole = [parameter for parameter in new if parameter not in cut and parameter.requires_grad == trainable]
            costs = [parameter.numel() for parameter in whole]
            for parameter, owner in zip(whole, owners(costs, world_size), strict=True):
                self._owners[parameter] = {owner: range(row_count(parameter.shape))}

    def _cuts(self, parameter: torch.Tensor) -> bool:
        world_size = self._workers.world_size
        if parameter.numel() < _WORTH_CUTTING * world_size or len(parameter) < world_size:
            return False
        return parameter.stride(0) * len(parameter) == parameter.numel()

    def _keep_own(self, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        """Lets `load_state_dict` take a whole state."""
        if "state" not in state:
            return state
        parameters = saved_parameters(optimizer, state)
        parts = {key: self._own_part(parameters.get(key), values) for key, values in state["state"].items()}
        return state | {"state": {key: part for key, part in parts.items() if part is not None}}

    def _own_part(self, parameter: torch.Tensor | None, values: dict[str, Any] | None) -> dict[str, Any] | None:
        if parameter not in self._rows or values is None:
            return values
        rows, whole = self._rows[parameter], row_count(parameter.shape)
        if not rows:
            return None
        cut = slice(rows.start, rows.stop)
        return {name: value[cut] if follows_rows(value, whole) else value for name, value in values.items()}
