"""The workers as torch's device mesh, with the axes of the shard plan."""

import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samestep.parallel.plan import Axes
from samestep.workers import Workers


class Grid(NamedTuple):
    """This worker's two groups."""

    mesh: DeviceMesh
    """The workers that hold one copy of the model between them. FSDP knows of these alone."""
    replicas: "dist.ProcessGroup | None"
    """The workers that hold the same shards, if there are others."""


# Process groups hold threads and sockets for good, so a second engine shares those of the first.
_grids: "weakref.WeakKeyDictionary[Workers, dict[Axes, Grid]]" = weakref.WeakKeyDictionary()


def grid_of(workers: Workers, axes: Axes) -> Grid:
    """All workers call it together."""
    known = _grids.setdefault(workers, {})
    if axes not in known:
        known[axes] = _new_grid(workers, axes)
    return known[axes]


def _new_grid(workers: Workers, axes: Axes) -> Grid:
    assert workers.world is not None
    if axes.replicate == 1:
        return Grid(DeviceMesh.from_group(workers.world, workers.device.type), None)
    ranks = torch.arange(workers.world_size, device="cpu").view(axes)
    groups = [dist.new_subgroups_by_enumeration(each.tolist(), workers.timeout)[0] for each in (ranks.T, ranks)]
    mesh = DeviceMesh.from_group(groups, workers.device.type, ranks, mesh_dim_names=axes._fields)
    return Grid(mesh["shard"], groups[0])
