"""`strategy="fsdp"`: weights, gradients and optimizer state sharded by torch's FSDP2."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from samestep.nested import map_leaves
from samestep.optim import LAMB
from samestep.optim.core.base import BaseOptimizer
from samestep.optim.core.driven import TORCH_ELEMENTWISE, Driven, saved_parameters
from samestep.parallel.blocks import blocks_of
from samestep.parallel.fsdp_casts import drop_casts
from samestep.parallel.fsdp_gradients import ShardedGradients, WholeGradients
from samestep.parallel.fsdp_units import Place, Unit
from samestep.parallel.gradients import Gradients
from samestep.parallel.plan import Axes
from samestep.parallel.strategy import Settings, Strategy, check_keywords
from samestep.precision import needs_own_type
from samestep.reporting import listing, warn
from samestep.tensors import overlapping, trainable
from samestep.torch_private import gradient_hooks, uncompiled
from samestep.workers import Workers
from samestep.workers.messages import DifferentCalls

_KEEP_THE_BITS = {"shard", "mesh", "reshard_after_forward"}


class Sharded(Strategy):
    name = "fsdp"
    holds_bitwise = True
    takes_combined_accum = False
    takes_in_backward = False
    cuts_weights = True

    def __init__(self, workers: Workers, settings: Settings) -> None:
        if workers.world_size % settings.replicas:
            raise ValueError(
                f"replicas={settings.replicas} does not divide the {workers.world_size} worker(s) into equal groups: "
                "give a divisor, or leave replicas out. Checkpoints load under any number of replicas"
            )
        if len(counts := set(workers.exchange("Engine(strategy='fsdp')", settings.replicas))) > 1:
            raise ValueError(f"the workers were given different replicas, {listing(sorted(counts))}: give all the same")
        super().__init__(workers, settings)

    def check(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        self._check_options(options)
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

    def home_of_weights(self, device: torch.device, options: Mapping[str, Any]) -> torch.device:
        if not isinstance(options.get("offload_policy"), CPUOffloadPolicy) or device.type == "cpu":
            return device
        if isinstance(self.gradients, ShardedGradients):
            return torch.device("cpu")
        warn("offload_policy is not applied, since a replica of one worker does not use FSDP: give it two or more")
        return device

    def prepare_model(
        self, model: nn.Module, name: str, options: Mapping[str, Any], fill: Callable[[], None] = lambda: None
    ) -> nn.Module:
        plain, gradients = uncompiled(model), self.gradients
        self.settings.precision.apply(model)
        if isinstance(gradients, ShardedGradients):
            # FSDP replaces the parameters.
            hooks = {key: gradient_hooks(each) for key, each in plain.named_parameters()}
            if self.settings.precision.name in ("bf16", "fp16"):
                drop_casts(plain.modules())
            units = _shard(plain, name, {"mesh": gradients.grid.mesh, "reshard_after_forward": True, **options})
            fill()  # Only now, so that no worker ever holds all the weights.
            gradients.guard(units)
            for key, parameter in plain.named_parameters():
                for hook in hooks[key]:
                    with trainable(parameter):
                        parameter.register_hook(hook)
            for module in plain.modules():
                if hasattr(type(module), "save_pretrained"):
                    vars(module)["save_pretrained"] = functools.partial(self._save_pretrained, module)
        else:
            assert isinstance(gradients, WholeGradients)
            fill()
            for parameter in plain.parameters():
                gradients.guard(parameter)
        vars(plain)["__deepcopy__"] = _refuse_copy
        self._take_in(model, name, cut_weights=isinstance(gradients, ShardedGradients))
        self.buffers.watch(model, broadcast_others=True)
        return model

    def check_optimizer(self, optimizer: Driven, shard_state: bool | None) -> None:
        if shard_state is False:
            raise ValueError("strategy='fsdp' always shards the optimizer's state: use 'zero' with shard_state=False")
        _check_rule(optimizer.optimizer, self.settings.bitwise)
        if isinstance(self.gradients, ShardedGradients):
            self._warn_unless_by_tensor(optimizer, shard_state, "use strategy='zero' with shard_state=False")
        optimizer.optimizer.register_load_state_dict_pre_hook(_shard_state)

    def prepare_optimizer(self, optimizer: Driven, new: Sequence[torch.Tensor], shard_state: bool | None) -> None:
        _check_rule(optimizer.optimizer, self.settings.bitwise)  # For groups that were added.

    def reshard(self) -> None:
        if isinstance(self.gradients, ShardedGradients):
            self.gradients.reshard()

    def full_model_state(self, model: nn.Module) -> dict[str, Any]:
        self.workers.barrier("engine.full_state_dict")
        return _whole(model.state_dict(keep_vars=True))

    def full_optimizer_state(self, optimizer: Driven) -> dict[str, Any]:
        self.workers.barrier("engine.full_state_dict")
        return _whole(optimizer.optimizer.state_dict())

    def _check_options(self, options: Mapping[str, Any]) -> None:
        check_keywords(fully_shard, options, own=["shard"])
        if "mesh" in options and (options["mesh"].shape != (self.workers.world_size,) or self.settings.replicas > 1):
            raise ValueError(
                "strategy='fsdp' takes only a 1-D mesh of all workers, and none with replicas: leave mesh out, and "
                "for HSDP use Engine(replicas=...)"
            )
        if any(parameter.requires_grad for parameter in options.get("ignored_params") or ()):
            raise ValueError("nothing would sum the gradients of ignored_params: freeze them, or let FSDP shard them")
        if self.settings.bitwise and (others := options.keys() - _KEEP_THE_BITS):
            raise ValueError(
                f"with bitwise=True, strategy='fsdp' cannot take {listing(sorted(others))}, which one worker would "
                "not apply: leave out one of the two. For 16-bit arithmetic, use Engine(precision='bf16')"
            )

    def _save_pretrained(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Without a `state_dict` of the script's, it needs all workers. On one alone it would hang."""
        if len(args) < 3 and kwargs.get("state_dict") is None:
            try:
                self.workers.barrier("save_pretrained")
            except DifferentCalls as error:
                error.add_note("Under strategy='fsdp', call save_pretrained on all workers: each has part of the model")
                raise
            self.reshard()
            if not hasattr(model, "peft_config"):  # peft gathers by itself, and only the adapter.
                kwargs["state_dict"] = _whole(model.state_dict(keep_vars=True))
        return type(model).save_pretrained(model, *args, **kwargs)

    def _peers(self) -> Workers:
        return self.workers

    def _axes(self) -> Axes:
        return Axes(replicate=self.settings.replicas, shard=self.workers.world_size // self.settings.replicas)

    def _gradients(self) -> Gradients:
        kind = WholeGradients if self.sharding.plan.axes.shard == 1 else ShardedGradients
        return kind(self.workers, self.sharding, self.settings.bitwise)


def _shard(model: nn.Module, name: str, options: dict[str, Any]) -> list[Unit]:
    classes = options.pop("shard", None)
    if classes is not None:
        classes = (classes,) if isinstance(classes, type) else tuple(classes)
    paths = {module: path for path, module in model.named_modules(prefix=name)}
    ignored = options.get("ignored_params") or set()
    taken: set[Place] = set()
    units = []

    def free_places(module: nn.Module) -> dict[Place, nn.Parameter]:
        named = ((part, part.named_parameters(recurse=False, remove_duplicate=False)) for part in module.modules())
        found = {(part, key): each for part, own in named for key, each in own if each not in ignored}
        return {place: each for place, each in found.items() if place not in taken}

    def add(module: nn.Module) -> None:
        places = list(free_places(module))
        taken.update(places)
        sharded: Any = fully_shard(module, **options)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        units.append(Unit(sharded, paths[module], places))

    for block in [*blocks_of(model, classes), model]:
        # FSDP trains one type in a unit, and "bf16-true" leaves some layers in float32.
        if len({each.dtype for each in free_places(block).values() if each.requires_grad}) > 1:
            for part in block.modules():
                if part is not block and needs_own_type(part) and free_places(part):
                    add(part)
        add(block)
    return units


def _check_rule(optimizer: Any, bitwise: bool) -> None:
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ValueError("strategy='fsdp' makes all gradients dense, which SparseAdam refuses: use 'zero', or Adam")
    if not bitwise:
        return
    what, groups = type(optimizer).__name__, optimizer.param_groups
    if isinstance(optimizer, BaseOptimizer):
        is_exact = not isinstance(optimizer, LAMB)  # Its sums are added shard by shard.
    # torch rounds a tensor's last elements in another way in its fused kernels, and in 16 bits.
    elif any(group.get("fused") for group in groups):
        is_exact, what = False, f"{what} with fused=True"
    elif any(each.itemsize < 4 and each.requires_grad for group in groups for each in group["params"]):
        is_exact, what = False, f"{what} on 16-bit weights"
    else:
        is_exact = type(optimizer) in TORCH_ELEMENTWISE
    if not is_exact:
        raise ValueError(
            f"with bitwise=True, strategy='fsdp' cannot take {what}, whose result may depend on where a tensor is cut: "
            "use samestep.optim's AdamW, Adam, SGD, RMSprop or Muon, or strategy='zero'"
        )


def _refuse_copy(memo: Any) -> None:
    raise TypeError(
        "a model that is prepared under strategy='fsdp' cannot be copied, as AveragedModel and copy.deepcopy do: make "
        "the copy first and give prepare_model both, or use strategy='zero'"
    )


def _whole(state: dict[str, Any]) -> dict[str, Any]:
    @functools.cache  # By identity, so that tied weights stay tied.
    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if not isinstance(tensor, DTensor):
            return tensor
        local, mesh = tensor.to_local(), tensor.device_mesh
        if dist.get_backend(mesh.get_group()) == "gloo":  # `full_tensor` crashes the process with gloo on a GPU.
            mesh = DeviceMesh.from_group(mesh.get_group(), "cpu")
        # Neither gloo nor NCCL has int16, the type of a bf16 weight's further bits.
        sent = local.view(torch.bfloat16) if local.dtype == torch.int16 else local
        # It moves the shard to the mesh's device, which an offloaded one is not on.
        spread = DTensor.from_local(sent, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
        return spread.full_tensor().view(local.dtype).cpu()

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
