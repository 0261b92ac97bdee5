"""`save="trainable"`: weights that have not changed since they were prepared are stored as checksums alone.

The checksum is a weighted sum of the bits, modulo 2⁶⁴. Unlike a CRC it adds up over rows, so it is the same however
the tensor is sharded, and it is computed where the tensor is.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.layout import local_rows, plain_key
from samestep.checkpoint.regions import bands
from samestep.checkpoint.tree import dtype_name
from samestep.tensors import is_dtensor
from samestep.torch_private import local_shard
from samestep.workers import Workers

TAG = "$checksum"
_WORDS = (torch.int32, torch.int16, torch.int8)

Record = list[Any]  # dtype, shape, and the checksum in hexadecimal


def record_in(data: Any) -> Record | None:
    """What an entry of a stored model says of a tensor, if it holds only its checksum."""
    return data.get(TAG) if isinstance(data, dict) else None


def candidates(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """By plain key, the model's `state` without its buffers: parameters, and what a quantized one lists with it."""
    buffers = {plain_key(model, key) for key, _ in model.named_buffers(remove_duplicate=False)}
    tensors = {plain_key(model, key): value for key, value in state.items() if isinstance(value, Tensor)}
    return {
        key: tensor
        for key, tensor in tensors.items()
        if key not in buffers and tensor.layout == torch.strided and not key.endswith("_extra_state")
    }


def records(workers: Workers, call: str, tensors: Mapping[str, Tensor]) -> dict[str, Record]:
    """The record of each whole tensor. All workers call this together."""
    sums, of_shards = {}, {}
    for key, tensor in tensors.items():
        rows = local_rows(tensor) if is_dtensor(tensor) else None
        sums[key] = _weighted_sum(local_shard(tensor) if is_dtensor(tensor) else tensor, rows)
        if rows is not None:
            of_shards[key] = rows, sums[key]
    everyone = workers.exchange(call, of_shards)
    for key in of_shards:  # By rows, since replicas hold the same ones.
        sums[key] = sum(dict(theirs[key] for theirs in everyone if key in theirs).values())
    return {key: [dtype_name(each.dtype), list(each.shape), f"{sums[key] % 2**64:x}"] for key, each in tensors.items()}


def unchanged(workers: Workers, tensors: Mapping[str, Tensor], at_start: Mapping[str, Record]) -> dict[str, Record]:
    """The records of those that are frozen and as they were at the start, on every worker. All call this together."""
    call = "saving a checkpoint"
    now = records(workers, call, {key: each for key, each in tensors.items() if not each.requires_grad})
    same = set.intersection(*workers.exchange(call, {key for key in now if now[key] == at_start.get(key)}))
    return {key: record for key, record in now.items() if key in same}


@torch.no_grad()
def _weighted_sum(tensor: Tensor, rows: range | None) -> int:
    if not tensor.numel():
        return 0
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for band, held in bands(tensor.detach(), rows):
        data = band.contiguous().view(-1).view(torch.uint8).view(len(held), -1)
        word = next(each for each in _WORDS if data.shape[1] % each.itemsize == 0)
        words = (data.clone() if data.storage_offset() % word.itemsize else data).view(word).long()
        by_row = words.mul_(_multipliers(range(-words.shape[1], 0), tensor.device)).sum(1)
        total += by_row.mul_(_multipliers(held, tensor.device)).sum()
    return int(total)


def _multipliers(places: range, device: torch.device) -> Tensor:
    """An odd number for each place, scrambled so that changes in two places do not cancel."""
    numbers = torch.arange(places.start, places.stop, device=device)
    for factor in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        numbers = (numbers + factor) * factor
        numbers ^= (numbers >> 31) & (2**33 - 1)
    return numbers | 1
