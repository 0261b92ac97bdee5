"""Checks a model, places it, and makes it the same on all workers."""

from collections.abc import Container, Mapping
from itertools import chain

import torch
from torch import nn

from samestep.parallel.flat import broadcast
from samestep.tensors import is_dtensor
from samestep.workers import Workers


def check_model(model: nn.Module, workers: Workers) -> None:
    """Refuses what cannot be prepared, on all workers together."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"prepare_model needs a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise TypeError(f"the engine spreads the model itself: pass the module inside this {type(model).__name__}")
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    for name, tensor in tensors.items():
        if is_dtensor(tensor) and workers.world_size > 1:
            raise ValueError(
                f"{name} is sharded already, and the engine spreads the model itself: prepare each module once, "
                "without fully_shard. Under strategy='fsdp', strategy_kwargs={'shard': [...]} names the blocks"
            )
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"{name} has no values yet: run a lazy model once, or load its weights, before preparing it"
            )
    layouts = workers.exchange("engine.prepare_model", {name: (tuple(t.shape), t.dtype) for name, t in tensors.items()})
    for rank, layout in enumerate(layouts):
        for name in chain(layouts[0], layout):
            if layout.get(name) != layouts[0].get(name):
                raise ValueError(
                    f"the workers built different models: {name} is {layouts[0].get(name, 'missing')} on worker 0 and "
                    f"{layout.get(name, 'missing')} on worker {rank}. Build it from values that they share"
                )


def check_unchanged(models: Mapping[str, nn.Module], known: Container[torch.Tensor]) -> None:
    """Refuses parameters that were put into a prepared model, since no optimizer or other worker knows of them."""
    for name, model in models.items():
        for key, parameter in model.named_parameters():
            if parameter.requires_grad and parameter not in known:
                raise ValueError(
                    f"{key} of {name!r} was added or replaced after prepare_model, and would not be trained: "
                    "finish building the model first, and load weights without assign=True"
                )


def target_device(move_to_device: bool | torch.device | str | int, workers: Workers) -> torch.device | None:
    """What a `move_to_device` argument asks for."""
    if isinstance(move_to_device, bool):
        return workers.device if move_to_device else None
    return torch.device(move_to_device)


def place_model(model: nn.Module, device: torch.device | None, workers: Workers) -> None:
    if device is not None:
        model.to(device)
    if workers.world_size > 1:
        broadcast(workers, [tensor.detach() for tensor in chain(model.parameters(), model.buffers())])
