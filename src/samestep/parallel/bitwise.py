"""Sums gradients in an order that does not depend on the number of workers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from samestep.parallel.flat import Flat, fill, in_buckets
from samestep.parallel.sums import Sums, indices_of, mask_of
from samestep.parallel.tree import Tree, finish, subtree_sizes
from samestep.scalars import Scalar
from samestep.workers import Workers
from samestep.workers.messages import wait

Gradients = dict[int, torch.Tensor]


def _add(left: Gradients, right: Gradients) -> Gradients:
    both = [index for index in right if index in left]
    if both:
        torch._foreach_add_([left[index] for index in both], [right[index] for index in both])
    return right | left


@dataclass
class Pass:
    """One pass over a step's micro-batches, and this worker's part of its tree."""

    counts: Sequence[int]
    tree: Tree[Gradients]
    stop: int
    used: bool = False


class TreeSums(Sums):
    """Each micro-batch's gradient is a leaf. Workers sum whole subtrees, swap slices, finish the tree and gather."""

    def __init__(self, workers: Workers, accum_dtype: torch.dtype | None) -> None:
        super().__init__(accum_dtype)
        self._workers = workers
        self._passes: list[Pass] = []
        self._open: int | None = None  # the place whose gradient is in .grad
        self._sparse: set[int] = set()

    def begin_pass(self, counts: Sequence[int]) -> None:
        self._close_leaf()
        start = sum(counts[: self._workers.rank])
        self._passes.append(Pass(counts, Tree(_add, start), start + counts[self._workers.rank]))

    def end_step(self) -> None:
        self._passes = []

    def backward(self, loss: torch.Tensor, factor: Scalar, place: int, is_last: bool) -> None:
        if place != self._open:
            self._close_leaf()
        self._open, self._passes[-1].used = place, True
        super().backward(loss, factor, place, is_last)

    def flags(self) -> tuple[int, int]:
        super().flags()
        self._close_leaf()
        for each in self._passes:
            each.tree.pad(each.stop, dict)
        present = mask_of({index for each in self._passes for subtree in each.tree.values for index in subtree})
        used = mask_of(number for number, each in enumerate(self._passes) if each.used)
        size = len(self.parameters)
        return present | mask_of(self._sparse) << size | used << 2 * size, 2 * size + len(self._passes)

    def reduce(self, flags: int, wanted: int) -> None:
        size = len(self.parameters)
        present, sparse = indices_of(flags & wanted), flags >> size
        passes = [self._passes[number] for number in indices_of(flags >> 2 * size)]
        totals: Gradients = {}
        if self._workers.world_size == 1:
            for each in passes:
                totals = _add(totals, finish(_add, each.counts, each.tree.values))
        else:
            for bucket in in_buckets(((i, self.parameters[i]) for i in present), self.accum_dtype, self.bucket_bytes):
                totals.update(zip(bucket, self._exchange(bucket, passes), strict=True))
        for index in present:
            self.parameters[index].grad = totals[index].to_sparse(1) if sparse >> index & 1 else totals[index]
        self._passes = []

    def clear(self, stepped: str = "") -> None:
        super().clear()
        self._passes, self._open, self._sparse = [], None, set()

    def _arrive(self, index: int, gradient: torch.Tensor) -> None:
        if gradient.is_sparse:
            self._sparse.add(index)
            gradient = gradient.to_dense()
        super()._arrive(index, gradient)

    def _close_leaf(self) -> None:
        if self._open is None:
            return
        tree = self._passes[-1].tree
        tree.pad(self._open, dict)
        self._open = None
        tree.push({index: gradient for index, gradient in enumerate(self._take()) if gradient is not None})

    def _exchange(self, bucket: list[int], passes: list[Pass]) -> list[torch.Tensor]:
        """The bucket's finished sums. Each worker finishes the tree for one slice of it."""
        world_size, group = self._workers.world_size, self._workers.gradient_group
        likes = [self.parameters[index] for index in bucket]
        flat = Flat(likes, None if likes[0].is_complex() else self.accum_dtype, slices=world_size)
        slices = flat.buffer.view(world_size, -1)
        total = None
        for each in passes:
            own = each.tree.values
            sent = slices if len(own) == 1 else slices.new_empty(world_size, len(own), slices.shape[1])
            for number, subtree in enumerate(own):
                for index, view in zip(bucket, flat.views, strict=True):
                    fill(view, subtree.pop(index, None))
                if sent is not slices:
                    sent[:, number] = slices
            held = [len(sizes) for sizes in subtree_sizes(tuple(each.counts))]
            received = slices.new_empty(sum(held), slices.shape[1])
            sent = sent.view(-1, slices.shape[1])
            wait(dist.all_to_all_single(received, sent, held, [len(own)] * world_size, group=group, async_op=True))
            root = finish(torch.Tensor.add_, each.counts, received.unbind())
            total = root if total is None else total.add_(root)
        wait(dist.all_gather(list(slices.unbind()), total, group=group, async_op=True))
        return flat.views
