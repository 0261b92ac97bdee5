"""Whether a tensor's memory is simply its values. Kernels work through raw addresses, and may touch no other kind."""

import torch
from torch import Tensor

from samestep.tensors import is_dtensor

ORDINARY = (Tensor, torch.nn.Parameter)


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions from outermost to innermost."""
    dims = list(range(tensor.dim()))
    return dims if tensor.is_contiguous() else sorted(dims, key=tensor.stride().__getitem__, reverse=True)


def address(tensor: Tensor) -> int | None:
    """Where its first element is, or `None` if its values are not what lies there.

    They are not for a subclass, a lazily negated or conjugated view, autograd's zeros that have no memory, or the
    wrappers of `torch.func`.
    """
    if type(tensor) not in ORDINARY or tensor.layout != torch.strided or tensor.is_neg() or tensor.is_conj():
        return None
    try:
        first = tensor.data_ptr()
    except RuntimeError:
        return None
    # A view of a tensor that has no memory does have an address: its offset from 0.
    return first if first != tensor.storage_offset() * tensor.itemsize or not tensor.numel() else None


def holds_its_values(tensor: Tensor) -> bool:
    return address(tensor) is not None


def span(tensor: Tensor) -> int:
    """The bytes from a strided tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def is_freed(tensor: Tensor) -> bool:
    """Whether a strided tensor's storage was resized to less than it needs. torch's own operations would crash too."""
    if type(tensor) not in ORDINARY or not (needed := span(tensor)):
        return False
    try:
        return tensor.storage_offset() * tensor.itemsize + needed > tensor.untyped_storage().nbytes()
    except RuntimeError:  # A wrapper, which has no storage of its own.
        return False


def plain(tensor: Tensor) -> Tensor:
    """A tensor with these values that can be read by its address and changed in place: itself, or else a copy.

    Its elements are side by side in some order of its dimensions. A sparse or distributed tensor is left as it is.
    """
    if tensor.layout != torch.strided or is_dtensor(tensor):
        return tensor
    if is_freed(tensor):
        raise RuntimeError(
            f"the memory of a gradient of shape {tuple(tensor.shape)} was freed: restore it, or set .grad to None"
        )
    if holds_its_values(tensor) and (tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()):
        return tensor
    return copied(tensor)


def copied(tensor: Tensor) -> Tensor:
    """An ordinary contiguous tensor with the same values. `clone` would keep a subclass."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy.copy_(tensor)
    return copy
