"""`strategy="fsdp"`: weights, gradients and optimizer state sharded by torch's FSDP2."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from samestep.nested import map_leaves
from samestep.parallel.fsdp_sums import ShardedSums
from samestep.parallel.strategy import Strategy, check_keywords, saved_parameters
from samestep.parallel.sums import Sums
from samestep.precision import Precision
from samestep.workers import Workers


def blocks_of(model: nn.Module, classes: tuple[type, ...] | None) -> list[nn.Module]:
    """The modules to shard on their own, inner ones first. One that shares a parameter stays with the whole."""

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            listed = isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
            if classes is not None or not listed:
                yield from search(child)
            if listed if classes is None else isinstance(child, classes):
                yield child

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    found = {block: uses(block) for block in search(model)}
    return [block for block, own in found.items() if own and all(everywhere[key] == own[key] for key in own)]


class Sharded(Strategy):
    name = "fsdp"
    takes_combined_accum = False

    def __init__(self, workers: Workers, accum_dtype: torch.dtype | None, bitwise: bool) -> None:
        super().__init__(workers, accum_dtype, bitwise)
        self._units: list[Any] = []
        self._optimizers: set[Optimizer] = set()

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

    def prepare_model(self, model: nn.Module, precision: Precision, options: Mapping[str, Any]) -> nn.Module:
        precision.apply(model)
        if isinstance(self.sums, ShardedSums):
            self._shard(getattr(model, "_orig_mod", model), self.sums, dict(options))
        self.sums.watch(model.parameters())
        self.buffers.watch(model, broadcast_others=True)
        return model

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            optimizer.register_load_state_dict_pre_hook(_shard_state)

    def settle(self) -> None:
        for unit in self._units:
            unit.reshard()

    def before_update(self, optimizer: Optimizer) -> None:
        self.settle()  # A whole copy that a forward pass left behind would miss the update.

    def local(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.to_local() if isinstance(gradient, DTensor) else gradient

    def total(self, squares: torch.Tensor) -> torch.Tensor:
        if self.workers.world_size > 1:
            squares = squares.to(self.workers.device)
            dist.all_reduce(squares)
        return squares

    def full_model_state(self, model: nn.Module) -> dict[str, Any]:
        return _whole(model.state_dict(keep_vars=True))

    def full_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return _whole(optimizer.state_dict())

    def _shard(self, model: nn.Module, sums: ShardedSums, options: dict[str, Any]) -> None:
        classes = options.pop("shard", None)
        if classes is not None:
            classes = (classes,) if isinstance(classes, type) else tuple(classes)
        assert self.workers.world is not None
        options.setdefault("mesh", DeviceMesh.from_group(self.workers.world, self.workers.device.type))
        options.setdefault("reshard_after_forward", True)
        taken: set[tuple[nn.Module, str]] = set()
        for unit in [*blocks_of(model, classes), model]:
            places = [(module, name) for module in unit.modules() for name, _ in module.named_parameters(recurse=False)]
            places = [place for place in places if place not in taken]
            taken.update(places)
            sharded: Any = fully_shard(unit, **options)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            sums.guard(unit, places, is_root=unit is model)
            self._units.append(sharded)

    def _peers(self) -> Workers:
        return self.workers

    def _sums(self, accum_dtype: torch.dtype | None, bitwise: bool) -> Sums:
        return ShardedSums(self.workers, accum_dtype) if self.workers.world_size > 1 else Sums(accum_dtype)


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
