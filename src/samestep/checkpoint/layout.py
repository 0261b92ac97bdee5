"""Names and rows that do not depend on how a model is wrapped or sharded."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samestep.checkpoint.format import Reader
from samestep.dividing import chunk_range
from samestep.tensors import distributed_like, is_dtensor
from samestep.torch_private import WRAPPER_LEVELS, child

if TYPE_CHECKING:
    from samestep.checkpoint.run import Run


def local_rows(tensor: Any) -> range | None:
    """The rows of a DTensor that this worker holds, or None if it holds a copy of all."""
    if all(placement.is_replicate() for placement in tensor.placements):
        return None
    if len(tensor.placements) != 1 or not tensor.placements[0].is_shard(0):
        raise ValueError(f"checkpoints hold tensors sharded along their first dimension, not {tensor.placements}")
    return chunk_range(tensor.shape[0], tensor.device_mesh.get_local_rank(), tensor.device_mesh.size())


def read_shard(reader: Reader, name: str, like: Any) -> Tensor:
    """A stored tensor as a DTensor sharded as `like` is. Only this worker's rows are read."""
    local = reader.read(name, local_rows(like))
    shape = torch.Size([*like.shape[:1], *local.shape[1:]])
    stride = torch.empty(shape, device="meta").stride()
    return distributed_like(local.to(like.device), like, shape, stride)


def plain_key(model: nn.Module, key: str) -> str:
    """A `state_dict` key without the levels that `torch.compile`, `DataParallel` and the like have added."""
    kept = []
    module: nn.Module | None = model
    for name in key.split("."):
        parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        if name not in WRAPPER_LEVELS and not (parallel and name == "module"):
            kept.append(name)
        module = child(module, name) if module is not None else None
    return ".".join(kept)


def named_parameters(run: "Run") -> dict[Tensor, str]:
    """A name for each parameter of a prepared model: the model's and its own."""
    known: dict[Tensor, str] = {}
    for model_name, model in sorted(run.models.items()):
        for key, parameter in model.named_parameters():
            known.setdefault(parameter, f"{model_name}/{plain_key(model, key)}")
    return known


def parameter_names(run: "Run", optimizer: Optimizer) -> dict[Tensor, str]:
    """A name for each parameter of `optimizer`: as in `named_parameters`, or else its position."""
    known = named_parameters(run)
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {parameter: known.get(parameter, f"#{index}") for index, parameter in enumerate(parameters)}


def identity(tensor: Any) -> tuple[Any, ...]:
    """Equal for two entries of a `state_dict(keep_vars=True)` that are one tied tensor."""
    if is_dtensor(tensor) or tensor.layout != torch.strided or tensor.numel() == 0:
        return (id(tensor),)
    return (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
