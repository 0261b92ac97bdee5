"""Sorts tensors into launches once, and checks before each later run that the addresses still mean the same."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.kernels import reference
from samestep.kernels.backends import compiled_backend
from samestep.kernels.formats import BLOCK
from samestep.kernels.gpu_tables import Table
from samestep.kernels.graph import trace
from samestep.kernels.kernel import Extent, Kernel, Numbers
from samestep.kernels.survey import ORDINARY, Survey, survey

_COMPILED_TYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int16, torch.int8}


class Job(NamedTuple):
    """A kernel on one parameter."""

    kernel: Kernel
    slots: Sequence[int]
    """Where its columns, and then its step count, are in the plan's list of tensors."""
    start: int = 0
    seed: int = 0


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions from outermost to innermost."""
    dims = list(range(tensor.dim()))
    return dims if tensor.is_contiguous() else sorted(dims, key=tensor.stride().__getitem__, reverse=True)


def _views(job: Job, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A job's tensors with their dimensions in the order in which the kernel walks them."""
    views = [tensors[slot] for slot in job.slots]
    # Blocks go by logical index. Otherwise any order will do, as long as all share it.
    if not job.kernel.blocked and not views[0].is_contiguous():
        order, count = memory_order(views[0]), len(job.kernel.columns)
        views[:count] = [view.permute(order) for view in views[:count]]
    return views


def _is_dense(view: Tensor) -> bool:
    return view.is_contiguous() and not view.is_neg() and not view.is_conj()


def _check(job: Job, tensors: Sequence[Tensor]) -> None:
    """The last defence before a kernel trusts an address."""
    first = tensors[job.slots[0]]
    for slot, part in zip(job.slots, job.kernel.columns, strict=False):
        tensor = tensors[slot]
        shape = (len(first), -(-first.shape[1:].numel() // BLOCK)) if part.per_block else first.shape
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, part.dtype, first.device):
            raise RuntimeError(
                f"parameter {job.seed} is {tuple(first.shape)} on {first.device}, but its gradient or state is "
                f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}: clear them after changing a parameter"
            )
        if type(tensor) in ORDINARY and tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError(f"the memory of parameter {job.seed} or its gradient was freed: restore it first")


class _Route(NamedTuple):
    """What the layouts of a job's tensors decide."""

    module: ModuleType | None
    device: torch.device
    length: int
    row: int
    in_place: bool
    written_bytes: int


_routes: dict[Hashable, _Route] = {}
"""By kernel, back end and layouts. A model whose parameters take turns to have gradients needs a new plan each step."""


def _route(job: Job, tensors: Sequence[Tensor], backend: str | None) -> _Route:
    _check(job, tensors)
    views = _views(job, tensors)
    first, length = views[0], views[0].numel()
    compilable = all(part.dtype in _COMPILED_TYPES for part in job.kernel.columns)
    compilable &= all(type(view) in ORDINARY for view in views)
    module = compiled_backend(first.device, backend) if compilable else None
    row = length // len(first) if job.kernel.blocked and length else 0
    in_place = module is not None and all(map(_is_dense, views))
    written_bytes = first.nbytes if in_place and 0 in trace(job.kernel).stores else 0
    return _Route(module, first.device, length, row if row % BLOCK else length, in_place, written_bytes)


def _find_routes(
    jobs: Sequence[Job], tensors: Sequence[Tensor], layouts: list[int], backend: str | None
) -> list[_Route]:
    # A survey does not see that a view is negated.
    known = {} if any(map(Tensor.is_neg, tensors)) else _routes
    if len(known) > 1 << 14:
        known.clear()
    routes = []
    for job in jobs:
        key = job.kernel, backend, *map(layouts.__getitem__, job.slots)
        routes.append(known.get(key) or known.setdefault(key, _route(job, tensors, backend)))
    return routes


def _overlapping(spans: list[tuple[int, int, int]]) -> set[int]:
    """Of (first byte, end, job), the jobs that share memory with an earlier span."""
    found, reached = set(), 0
    for begin, end, job in sorted(spans):
        if begin < reached:
            found.add(job)
        reached = max(reached, end)
    return found


class _Batch(NamedTuple):
    """Jobs of one kernel on one device, which run in one launch and in place."""

    launch: Any
    jobs: Table
    slots: np.ndarray


class _Single:
    """A job that runs alone, on the reference or through dense copies of the tensors that are laid out otherwise."""

    def __init__(self, job: Job, extent: Extent, launch: Any) -> None:
        self._job, self._extent, self._launch = job, extent, launch

    def __call__(self, tensors: Sequence[Tensor], numbers: Numbers, taken: Tensor | None) -> Tensor:
        kernel, views = self._job.kernel, _views(self._job, tensors)
        dense = [view if _is_dense(view) else view.clone(memory_format=torch.contiguous_format) for view in views]
        if self._launch is None:
            sums = reference.run(kernel, dense, self._extent, numbers, None if taken is None else taken[0])
        else:
            self._launch.bind(np.array([[tensor.data_ptr() for tensor in dense]], np.int64))
            sums = self._launch(numbers, None if taken is None else taken.to(dense[0].device))[0]
        for column in trace(kernel).stores:
            if dense[column] is not views[column]:
                views[column].copy_(dense[column])
        return sums


class Plan:
    """How to run some jobs of one rule. It holds none of their tensors, and so keeps no memory alive."""

    def __init__(self, jobs: Sequence[Job], tensors: list[Tensor], backend: str | None = None) -> None:
        self._count, self._sum_count = len(jobs), len(jobs[0].kernel.rule.sums)
        self._device = tensors[0].device if tensors[0].device.type != "mps" else torch.device("cpu")
        layouts, addresses = survey(tensors)
        self._layouts = layouts.tobytes()
        routes = _find_routes(jobs, tensors, layouts.tolist(), backend)

        writers = [number for number, route in enumerate(routes) if route.written_bytes]
        self._written = [jobs[number].slots[0] for number in writers]
        self._written_slots = np.array(self._written, np.int64)
        begins = zip(addresses[self._written_slots].tolist(), writers, strict=True)
        # Parameters that share memory take turns, as they do in torch.
        sharing = _overlapping([(begin, begin + routes[number].written_bytes, number) for begin, number in begins])

        self._singles: dict[int, _Single] = {}
        alike: dict[tuple[Any, Kernel, torch.device], dict[int, Extent]] = defaultdict(dict)
        for number, (job, route) in enumerate(zip(jobs, routes, strict=True)):
            extent = Extent(route.length, route.row, job.start, job.seed)
            if route.in_place and number not in sharing:
                alike[route.module, job.kernel, route.device][number] = extent
            else:
                launch = route.module and route.module.Launch(job.kernel, [extent], route.device)
                self._singles[number] = _Single(job, extent, launch)
        self._batches = [
            _Batch(
                module.Launch(kernel, list(extents.values()), device),
                Table(np.array(list(extents), np.int64), self._device),
                np.array([jobs[number].slots for number in extents]),
            )
            for (module, kernel, device), extents in alike.items()
        ]
        self._devices = [device for _, _, device in alike]
        self._bind(addresses)

    def _bind(self, addresses: np.ndarray) -> None:
        self._addresses = addresses
        for batch in self._batches:
            batch.launch.bind(addresses[batch.slots])

    def follow(self, found: Survey) -> bool:
        """Points the launches at the surveyed tensors, or returns False if they need another plan."""
        layouts, addresses = found
        if layouts.tobytes() != self._layouts:
            return False
        if addresses.tobytes() != self._addresses.tobytes():
            # Gradients move all the time, but what is written may have come to overlap.
            if (addresses != self._addresses)[self._written_slots].any():
                return False
            self._bind(addresses)
        return True

    def run(self, tensors: Sequence[Tensor], numbers: Numbers, taken: Tensor | None = None) -> Tensor:
        """Runs on the tensors that it was made for or last followed.

        Returns the rule's sums, valid until the next run. They and `taken` are float64, with a row for each job.
        """
        if self._written:
            # Otherwise a graph that saved the old weights would give wrong gradients instead of an error.
            torch.autograd.graph.increment_version(list(map(tensors.__getitem__, self._written)))
        if len(self._batches) == 1 and not self._singles:
            return self._batches[0].launch(numbers, taken)
        sums = torch.empty(self._count, self._sum_count, dtype=torch.float64, device=self._device)
        for (launch, jobs, _), device in zip(self._batches, self._devices, strict=True):
            batch_sums = launch(numbers, None if taken is None else taken[jobs.on_device()].to(device))
            if self._sum_count:
                sums[jobs.on_device()] = batch_sums.to(self._device)
        for number, single in self._singles.items():
            single_sums = single(tensors, numbers, None if taken is None else taken[number : number + 1])
            if self._sum_count:
                sums[number] = single_sums.to(self._device)
        return sums
