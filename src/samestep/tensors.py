"""What optimizers, strategies and checkpoints must all agree on about a tensor."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch


def is_dtensor(value: object) -> bool:
    """Whether `value` is distributed. There can be none until torch's slow-to-import module for them is loaded."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def row_count(shape: Sequence[int]) -> int:
    """The length along which tensors are sharded and sliced. A scalar is one row."""
    return shape[0] if len(shape) else 1


@contextmanager
def trainable(parameter: torch.Tensor) -> Iterator[None]:
    """torch takes hooks only on a parameter that is not frozen, but keeps them if it is frozen again."""
    before = parameter.requires_grad
    parameter.requires_grad_()
    try:
        yield
    finally:
        parameter.requires_grad_(before)
