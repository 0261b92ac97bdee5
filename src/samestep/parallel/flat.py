"""Packs many tensors into few buffers, because a collective costs much the same for one element as for thousands."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from samestep.nested import dense_parts
from samestep.workers.messages import wait

T = TypeVar("T")

BUCKET_BYTES = 25 * 2**20
_ALIGNMENT = 16  # elements; the GPU kernels are twice as fast on aligned gradients


def in_buckets(
    items: Iterable[tuple[T, torch.Tensor]], dtype: torch.dtype | None = None, limit: int = BUCKET_BYTES
) -> Iterator[list[T]]:
    """Groups items whose tensors share a device and a type, up to `limit` bytes. A larger tensor goes alone."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[T], int]] = {}
    for item, tensor in items:
        kind = tensor.device, tensor.dtype
        size = tensor.numel() * (dtype or tensor.dtype).itemsize
        bucket, used = filling.get(kind, ([], 0))
        if bucket and used + size > limit:
            yield bucket
            bucket, used = [], 0
        bucket.append(item)
        filling[kind] = bucket, used + size
    yield from (bucket for bucket, _ in filling.values())


class Flat:
    """One buffer, with a view for each of `likes` in that tensor's shape and memory order."""

    def __init__(self, likes: Sequence[torch.Tensor], dtype: torch.dtype | None = None, slices: int = 1) -> None:
        offsets = [0]
        for like in likes:
            offsets.append(offsets[-1] + _round_up(like.numel(), _ALIGNMENT))
        length = _round_up(max(offsets[-1], 1), slices)
        self.buffer = torch.zeros(length, dtype=dtype or likes[0].dtype, device=likes[0].device)
        self.views = [
            self.buffer.as_strided(like.shape, _dense_strides(like), offset)
            for like, offset in zip(likes, offsets, strict=False)
        ]


def fill(view: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Writes a gradient to its view. A missing one is −0, the only number whose addition changes no bit."""
    if gradient is None:
        (torch.view_as_real(view) if view.is_complex() else view).fill_(-0.0)
    elif gradient is not view:
        view.copy_(gradient.to_dense() if gradient.is_sparse else gradient)


@torch.no_grad()
def broadcast(tensors: Sequence[torch.Tensor], source: int) -> None:
    """Gives every worker the values that `source` has in these tensors."""
    sending = dist.get_rank() == source
    memory = [_unexpanded(part) for tensor in tensors for part in dense_parts(tensor) if part.numel()]
    for bucket in in_buckets(zip(memory, memory, strict=True)):
        flat = Flat(bucket)
        if sending:
            torch._foreach_copy_(flat.views, bucket)
        # As bytes, since back ends lack some types.
        wait(dist.broadcast(flat.buffer.view(torch.uint8), src=source, async_op=True))
        if not sending:
            torch._foreach_copy_(bucket, flat.views)


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Each element once: torch refuses to write to a tensor that repeats them."""
    if tensor.is_contiguous():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _dense_strides(like: torch.Tensor) -> tuple[int, ...]:
    return like.stride() if like.is_contiguous() else torch.empty_like(like, device="meta").stride()
