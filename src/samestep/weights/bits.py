"""A 16-bit weight and its *rest*: the further bits that make it up to float32."""

import torch
from torch import Tensor

from samestep.optim.core.state import REST, Storage


def rest_of(unrounded: Tensor, weight: Tensor) -> Tensor:
    """What the bfloat16 `weight` lacks of `unrounded`, as int16 on the host."""
    whole, rounded = (each.detach().to("cpu", torch.float32).view(torch.int32) for each in (unrounded, weight))
    # Exactly half a spacing upwards does not fit in int16, and loses float32's last bit.
    return (whole - rounded).clamp_(-(2**15), 2**15 - 1).short()


def widened(weight: Tensor, rest: Tensor | None) -> Tensor:
    """The weight with all the bits that are known of it."""
    if rest is None or not weight.numel():
        return weight
    options = {"backend": "reference", "state_dtype": torch.float32, "master_bits": 32}
    return Storage(weight, {REST: rest}, options, rows=None, seed=0).read_weight()


def converted(weight: Tensor, rest: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The weight in another type, with its rest. In its own type it is the one that the forward pass used."""
    return weight if dtype == weight.dtype else widened(weight, rest).to(dtype)
