"""Ties the shard plan to this worker's live parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from samestep.dividing import Division
from samestep.parallel.plan import Axes, Entry, ShardPlan
from samestep.tensors import is_dense, overlapping, row_count


class Sharding:
    """The prepared parameters, in the plan's order, and the plan in force. Only strategies change it."""

    def __init__(self, axes: Axes, rank: int, accum_dtype: torch.dtype | None) -> None:
        self.plan = ShardPlan(axes, accum_dtype=accum_dtype)
        self.rank = rank
        self.parameters: list[Tensor] = []
        self.index: dict[Tensor, int] = {}
        self.rows: dict[Tensor, range] = {}
        """For whole parameters whose update is shared out: this worker's `state_rows`."""

    def add(self, named: Iterable[tuple[str, Tensor]], *, cut_weights: bool = False) -> range:
        """Takes in the parameters that are new, and returns their indices."""
        first, entries = len(self.parameters), []
        for name, parameter in named:
            if parameter not in self.index:
                self.index[parameter] = len(self.parameters)
                self.parameters.append(parameter)
                entries.append(Entry(name, tuple(parameter.shape), parameter.dtype, parameter.device))
        self.plan = self.plan.with_parameters(entries, cut_weights=cut_weights)
        return range(first, len(self.parameters))

    def limit_buckets(self, size: int) -> None:
        self.plan = replace(self.plan, bucket_bytes=size)

    def follow_parameters(self) -> None:
        """Takes note of parameters that the script has converted, moved or resized since they were prepared."""
        entries = list(self.plan.entries)
        for index, (entry, parameter) in enumerate(zip(entries, self.parameters, strict=True)):
            if entry.owned is not None and entry.shape != parameter.shape:
                raise RuntimeError(
                    f"{entry.name} was sharded with shape {entry.shape}, and now has {tuple(parameter.shape)}: resize "
                    "it before it is prepared, or use strategy='ddp'"
                )
            if (entry.shape, entry.dtype, entry.device) != (parameter.shape, parameter.dtype, parameter.device):
                shape = tuple(parameter.shape)
                entries[index] = replace(entry, shape=shape, dtype=parameter.dtype, device=parameter.device)
                self.plan = replace(self.plan, entries=tuple(entries))

    def share_out(self, divisions: Mapping[Tensor, Division]) -> dict[Tensor, range]:
        """Gives these parameters' updates owners, and returns this worker's rows of those that got some.

        A parameter that shares memory with another stays with all workers, since one owner would undo the other's work.
        """
        shared = overlapping(self.parameters)
        chosen = {p: _fitted(p, each) for p, each in divisions.items() if p not in shared and is_dense(p) and p.numel()}
        # Frozen ones apart, or they would leave some workers all the state that is really there.
        for trains in (True, False):
            alike = {self.index[p]: each for p, each in chosen.items() if p.requires_grad == trains}
            self.plan = self.plan.with_owners(alike)
        own = {parameter: self.plan.state_rows(self.index[parameter], self.rank) for parameter in chosen}
        self.rows.update(own)
        return own


def _fitted(parameter: Tensor, division: Division) -> Division:
    """Rows can go to different workers only if each is a run of memory. Those of a transposed matrix are not."""
    rows = row_count(parameter.shape)
    if parameter.ndim and parameter.stride(0) * rows == parameter.numel():
        return division
    return division._replace(unit=rows)
