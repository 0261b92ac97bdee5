"""`strategy="fsdp"`: weights, gradients and optimizer state sharded by torch's FSDP2."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from samestep.nested import map_leaves
from samestep.optim.core.driven import Driven, saved_parameters
from samestep.parallel.blocks import blocks_of
from samestep.parallel.fsdp_gradients import ShardedGradients
from samestep.parallel.gradients import Gradients
from samestep.parallel.strategy import Strategy, check_keywords
from samestep.reporting import listing
from samestep.tensors import overlapping
from samestep.torch_private import uncompiled
from samestep.workers import Workers


class Sharded(Strategy):
    name = "fsdp"
    holds_bitwise = True
    takes_combined_accum = False
    takes_in_backward = False
    cuts_weights = True

    def check(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        check_keywords(fully_shard, options, own=["shard"])
        if "mesh" in options and options["mesh"].shape != (self.workers.world_size,):
            raise ValueError("strategy='fsdp' shards over all workers: give a 1-D mesh of them all, or leave mesh out")
        for name, parameter in model.named_parameters():
            if parameter.ndim == 0:
                raise ValueError(f"FSDP cannot shard {name}, which has no dimension: give it shape (1,), or use 'zero'")
            if not parameter.is_contiguous():
                raise ValueError(
                    f"FSDP cannot shard {name}, which is not contiguous: drop channels_last, or use 'zero'"
                )
        if shared := overlapping(model.parameters()):
            names = (name for name, parameter in model.named_parameters() if parameter in shared)
            raise ValueError(
                f"FSDP would untie {listing(names)}, which are separate parameters in the same memory: let the modules "
                "share one nn.Parameter, or use 'zero'"
            )

    def prepare_model(
        self, model: nn.Module, name: str, options: Mapping[str, Any], fill: Callable[[], None] = lambda: None
    ) -> nn.Module:
        self.settings.precision.apply(model)
        units = self._shard(uncompiled(model), name, dict(options)) if self.workers.world_size > 1 else []
        fill()  # Only now, so that no worker ever holds all the weights.
        if isinstance(self.gradients, ShardedGradients):
            for unit in units:
                self.gradients.guard(*unit)
        self._take_in(model, name, cut_weights=self.workers.world_size > 1)
        self.buffers.watch(model, broadcast_others=True)
        return model

    def check_optimizer(self, optimizer: Driven, shard_state: bool | None) -> None:
        if shard_state is False:
            raise ValueError("strategy='fsdp' always shards the optimizer's state: use 'zero' with shard_state=False")
        self._warn_unless_by_tensor(optimizer, shard_state, "use strategy='zero' with shard_state=False")
        optimizer.optimizer.register_load_state_dict_pre_hook(_shard_state)

    def reshard(self) -> None:
        if isinstance(self.gradients, ShardedGradients):
            self.gradients.reshard()

    def full_model_state(self, model: nn.Module) -> dict[str, Any]:
        self.workers.barrier("engine.full_state_dict")
        return _whole(model.state_dict(keep_vars=True))

    def full_optimizer_state(self, optimizer: Driven) -> dict[str, Any]:
        self.workers.barrier("engine.full_state_dict")
        return _whole(optimizer.optimizer.state_dict())

    def _shard(self, model: nn.Module, name: str, options: dict[str, Any]) -> list[tuple[Any, str, Any]]:
        classes = options.pop("shard", None)
        if classes is not None:
            classes = (classes,) if isinstance(classes, type) else tuple(classes)
        assert self.workers.world is not None
        options.setdefault("mesh", DeviceMesh.from_group(self.workers.world, self.workers.device.type))
        options.setdefault("reshard_after_forward", True)
        paths = {module: path for path, module in model.named_modules(prefix=name)}
        taken: set[tuple[nn.Module, str]] = set()
        units = []
        for unit in [*blocks_of(model, classes), model]:
            places = [(module, key) for module in unit.modules() for key, _ in module.named_parameters(recurse=False)]
            places = [place for place in places if place not in taken]
            taken.update(places)
            sharded: Any = fully_shard(unit, **options)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            units.append((sharded, paths[unit], places))
        return units

    def _peers(self) -> Workers:
        return self.workers

    def _gradients(self) -> Gradients:
        if self.workers.world_size == 1:
            return super()._gradients()
        return ShardedGradients(self.workers, self.sharding, self.settings.bitwise)


def _whole(state: dict[str, Any]) -> dict[str, Any]:
    @functools.cache  # By identity, so that tied weights stay tied.
    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if not isinstance(tensor, DTensor):
            return tensor
        local = tensor.to_local()
        if local.dtype != torch.int16:
            return tensor.full_tensor().cpu()
        # Neither gloo nor NCCL has int16, the type of a bf16 weight's further bits.
        disguised = DTensor.from_local(
            local.view(torch.bfloat16),
            tensor.device_mesh,
            tensor.placements,
            shape=tensor.shape,
            stride=tensor.stride(),
        )
        return disguised.full_tensor().view(torch.int16).cpu()

    return map_leaves(gather, state, torch.is_tensor)


def _shard_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Lets `load_state_dict` take a whole state."""
    parameters = saved_parameters(optimizer, state)

    def shard(value: Any, like: Any) -> Any:
        whole = type(value) is torch.Tensor and isinstance(like, DTensor) and value.shape[:1] == like.shape[:1]
        return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None) if whole else value

    return state | {
        "state": {
            key: {name: shard(value, parameters.get(key)) for name, value in values.items()}
            for key, values in state.get("state", {}).items()
        }
    }
