"""One bucket of gradients or weights, and its way between the workers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.parallel.flat import as_bytes
from samestep.parallel.sharding import Sharding
from samestep.parallel.tree import joined, subtree_sizes
from samestep.tensors import dense_strides
from samestep.torch_private import copy_each
from samestep.workers import Workers
from samestep.workers.messages import wait

_ALIGNMENT = 16  # elements; the GPU kernels are twice as fast on aligned gradients


class Run(NamedTuple):
    """Consecutive elements of one parameter, in the order of its memory."""

    parameter: int
    start: int
    stop: int


class Bucket:
    """Some parameters as one flat tensor, which holds first all that one owner updates, then all of the next.

    Where every worker updates everything, it has one such part. Nothing is padded, so no spare byte is sent.
    """

    def __init__(self, indices: list[int], sharding: Sharding, workers: Workers) -> None:
        plan, self._workers = sharding.plan, workers
        self._entries = {index: plan.entries[index] for index in indices}
        self._strides = {index: dense_strides(sharding.parameters[index]) for index in indices}
        first = plan.entries[indices[0]]
        self.indices = indices
        self.dtype, self.device = plan.gradient_dtype(indices[0]), first.device
        self.has_owners = first.owned is not None
        self._parts: list[list[Run]] = []
        for rank in range(workers.world_size if self.has_owners else 1):
            runs = []
            for index, entry in self._entries.items():
                if rows := plan.state_rows(index, rank):
                    runs.append(Run(index, rows.start * entry.row_length, rows.stop * entry.row_length))
            self._parts.append(sorted(runs, key=lambda run: (run.stop - run.start) % _ALIGNMENT > 0))
        self.sizes = [sum(run.stop - run.start for run in runs) for runs in self._parts]
        self.position = workers.rank if self.has_owners else 0
        # An owner receives its part from every worker at once, which must not take many times the bucket's memory.
        self.is_balanced = self.has_owners and max(self.sizes) * workers.world_size <= 2 * sum(self.sizes)
        starts = [run.start for runs in self._parts for run in runs]
        self._is_one_tensor = len(indices) == 1 and starts == sorted(starts)
        """Whether a tensor's own memory is the flat one, so that nothing need be copied."""

    def pack(self, wholes: dict[int, Tensor | None], length: int) -> Tensor:
        """Gradients as a flat tensor of this length. What is missing is −0, whose addition changes no bit."""
        flats = {index: self._flat(index, whole) for index, whole in wholes.items() if whole is not None}
        if self._is_one_tensor and flats and length == sum(self.sizes) and flats[self.indices[0]].dtype == self.dtype:
            return flats[self.indices[0]]
        packed = torch.empty(length, dtype=self.dtype, device=self.device)
        if len(flats) < len(self.indices) or length > sum(self.sizes):
            (torch.view_as_real(packed) if packed.is_complex() else packed).fill_(-0.0)
        pairs = [(view, _cut(flats[run.parameter], run)) for run, view in self._views(packed) if run.parameter in flats]
        _copy(pairs)
        return packed

    def unpack_own(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        """This worker's rows of each parameter, as views of its flat part."""
        offset = own.storage_offset()
        for index, start, stop in self._parts[self.position]:
            entry = self._entries[index]
            shape = (
                entry.shape
                if stop - start == entry.elements
                else ((stop - start) // entry.row_length, *entry.shape[1:])
            )
            view = own.as_strided(shape, self._strides[index], offset)
            yield index, view if view.is_cpu or offset % _ALIGNMENT == 0 else view.clone()
            offset += stop - start

    @torch.no_grad()
    def start_sharing(self, wholes: dict[int, Tensor]) -> "Sharing":
        """Starts to give every worker each owner's rows of these tensors, which are laid out as the parameters are."""
        flats = {index: whole.as_strided((whole.numel(),), (1,)) for index, whole in wholes.items()}
        like = flats[self.indices[0]]
        own = [like[:0], *(_cut(flats[run.parameter], run) for run in self._parts[self.position])]
        if self._is_one_tensor:
            torch.autograd.graph.increment_version(like)
            if sum(map(bool, self.sizes)) <= 2:
                return Sharing(_start_broadcasts(like, self.sizes, self._workers), [])
            return Sharing(_start_gather(torch.cat(own), like, self.sizes, self.is_balanced, self._workers), [])
        packed = like.new_empty(sum(self.sizes))
        works = _start_gather(torch.cat(own), packed, self.sizes, self.is_balanced, self._workers)
        skipped = set(self._parts[self.position])
        pairs = [(_cut(flats[run.parameter], run), view) for run, view in self._views(packed) if run not in skipped]
        return Sharing(works, pairs)

    def _views(self, packed: Tensor) -> Iterator[tuple[Run, Tensor]]:
        runs = [run for part in self._parts for run in part]
        return zip(runs, packed[: sum(self.sizes)].split([run.stop - run.start for run in runs]), strict=True)

    def _flat(self, index: int, gradient: Tensor) -> Tensor:
        gradient, strides = gradient.to_dense() if gradient.is_sparse else gradient, self._strides[index]
        if gradient.stride() != strides:
            gradient = gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
        return gradient.as_strided((gradient.numel(),), (1,))


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        copy_each([target for target, _ in pairs], [source for _, source in pairs])


def _cut(flat: Tensor, run: Run) -> Tensor:
    return flat if run.stop - run.start == len(flat) else flat[run.start : run.stop]


class Sharing(NamedTuple):
    """Owners' rows on their way to the other workers."""

    works: list[Any]
    pairs: list[tuple[Tensor, Tensor]]

    @torch.no_grad()
    def finish(self) -> None:
        for work in self.works:
            wait(work)
        _copy(self.pairs)


class Reduction:
    """The sum of one bucket over the workers, on its way to the owners. Making one starts it.

    `addends` are this worker's gradients. There is one set of them, unless `counts` is given: then they are the
    subtrees of its `counts[rank]` micro-batches, which are added in a tree that starts at place `start`.
    """

    def __init__(
        self,
        bucket: Bucket,
        workers: Workers,
        addends: list[dict[int, Tensor | None]],
        counts: tuple[int, ...] | None = None,
        start: int = 0,
    ) -> None:
        self.bucket, self._workers, self._start = bucket, workers, start
        self._in_a_tree = counts is not None
        self._counts = counts or (1,) * workers.world_size
        self._received: Tensor | None = None
        group, size = workers.group_for(bucket.device), sum(bucket.sizes)
        if counts is not None or bucket.is_balanced:
            # Where there are no owners to speak of, each worker adds up an equal slice, and all gather the result.
            self._slices = bucket.sizes if bucket.is_balanced else [-(-size // workers.world_size)] * workers.world_size
            self._works = [self._start_swap(addends, group)]
            return
        self._sent = bucket.pack(addends.pop(), size)
        if not bucket.has_owners:
            self._works = [dist.all_reduce(self._sent, group=group, async_op=True)]
            return
        parts = [(owner, part) for owner, part in enumerate(self._sent.split(bucket.sizes)) if len(part)]
        self._works = [dist.reduce(part, dst=owner, group=group, async_op=True) for owner, part in parts]

    @property
    def holds_copies(self) -> bool:
        """Whether it takes more memory in flight than its result will."""
        return self._received is not None or self.bucket.has_owners

    def finish(self, *, whole_tree: bool) -> list[tuple[Tensor, int]]:
        """This worker's flat part of the sum: as one tensor, or as subtrees with their sizes if more are to come."""
        for work in self._works:
            wait(work)
        if self._received is None:
            return [(self._own(self._sent), 1)]
        if not self._in_a_tree:
            return [(self._received.sum(0), 1)]
        tree = joined(Tensor.add_, self._counts, self._received.unbind(), self._start)
        sums = [(tree.root(), 1)] if whole_tree else list(zip(tree.values, tree.sizes, strict=True))
        if self.bucket.is_balanced:
            return [(total.clone(), size) for total, size in sums]
        gathered = []
        for total, size in sums:
            packed = total.new_empty(sum(self._slices))
            wait(*_start_gather(total, packed, self._slices, True, self._workers))
            gathered.append((self._own(packed), size))
        return gathered

    def _start_swap(self, addends: list[dict[int, Tensor | None]], group: "dist.ProcessGroup") -> Any:
        bucket, slices, sending = self.bucket, self._slices, len(addends)
        packed = []
        while addends:  # Each is freed as soon as it is packed.
            packed.append(bucket.pack(addends.pop(0), sum(slices)))
        if len(packed) == 1:
            self._sent = packed[0]
        else:
            by_receiver = zip(*(each.split(slices) for each in packed), strict=True)
            nothing = torch.empty(0, dtype=bucket.dtype, device=bucket.device)
            self._sent = torch.cat([nothing, *(part for parts in by_receiver for part in parts)])
        held = [len(sizes) for sizes in subtree_sizes(self._counts, self._start)]
        own, width = slices[self._workers.rank], bucket.dtype.itemsize
        self._received = self._sent.new_empty(sum(held), own)
        return dist.all_to_all_single(
            as_bytes(self._received.view(-1)),
            as_bytes(self._sent),
            [count * own * width for count in held],
            [sending * length * width for length in slices],
            group=group,
            async_op=True,
        )

    def _own(self, packed: Tensor) -> Tensor:
        sizes, position = self.bucket.sizes, self.bucket.position
        own = packed.narrow(0, sum(sizes[:position]), sizes[position])
        return own.clone() if self.bucket.has_owners else own


def _start_gather(own: Tensor, packed: Tensor, sizes: Sequence[int], is_balanced: bool, workers: Workers) -> list[Any]:
    """Starts to put all workers' flat tensors, which have these sizes, end to end in `packed`."""
    group, lengths = workers.group_for(own.device), [size * own.itemsize for size in sizes]
    parts, sent = list(as_bytes(packed).split(lengths)), as_bytes(own)
    if len(set(sizes)) == 1:
        return [dist.all_gather(parts, sent, group=group, async_op=True)]
    if is_balanced:
        copies, each = sent.repeat(len(sizes)), [len(sent)] * len(sizes)
        return [dist.all_to_all_single(as_bytes(packed), copies, lengths, each, group=group, async_op=True)]
    parts[workers.rank].copy_(sent)
    return _start_broadcasts(packed, sizes, workers)


def _start_broadcasts(packed: Tensor, sizes: Sequence[int], workers: Workers) -> list[Any]:
    """Starts to send each worker's part of `packed` from where it lies."""
    parts, group = enumerate(map(as_bytes, packed.split(list(sizes)))), workers.group_for(packed.device)
    return [dist.broadcast(part, src=rank, group=group, async_op=True) for rank, part in parts if len(part)]
