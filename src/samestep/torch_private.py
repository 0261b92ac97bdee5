"""Every private name of torch that samestep uses. Each has a test that fails when torch changes it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

F = TypeVar("F", bound=Callable[..., Any])

# Tensors

add_each = torch._foreach_add_
copy_each = torch._foreach_copy_
multiply_each = torch._foreach_mul_
assert_on_device = torch._assert_async
OperatorMode = TorchDispatchMode
"""A subclass sees each operator that runs while it is entered, in a backward pass too."""


def version(tensor: Tensor) -> int:
    """A number that grows with each change in place."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def sparse_indices(tensor: Tensor) -> Tensor:
    """A COO tensor's indices, coalesced or not."""
    return tensor._indices()


def sparse_values(tensor: Tensor) -> Tensor:
    """A COO tensor's values, coalesced or not."""
    return tensor._values()


def local_shard(tensor: Any) -> Tensor:
    """A DTensor's own memory, without the autograd node that `to_local` costs."""
    return tensor._local_tensor


def shard_offsets(tensor: Any) -> Sequence[int]:
    """Where a DTensor's local shard starts, along each dimension."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]


def with_shard(like: Any, shard: Tensor) -> Tensor:
    """A DTensor with the layout of `like`, whose memory is `shard`, on whichever device that is."""
    return type(like)(shard, like._spec, requires_grad=False)


def implementation_address(tensor: Tensor) -> int:
    """The address of the C++ object behind a tensor."""
    return tensor._cdata


def dispatch_keys(tensor: Tensor) -> int:
    """The bits that say which of torch's back ends and wrappers a tensor goes through."""
    return torch._C._dispatch_keys(tensor).raw_repr()


def dispatch_key(name: str) -> int:
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()


# Autograd


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """What has been given to `register_hook`, in order."""
    return list((tensor._backward_hooks or {}).values())


def next_node_number() -> int:
    """Autograd numbers the nodes of its graphs in the order of their making."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def may_hook_saved_tensors() -> bool:
    """Whether `saved_tensors_hooks` are allowed here, and would switch off no others."""
    autograd: Any = torch._C._autograd
    return autograd._saved_tensors_hooks_is_enabled() and autograd._top_saved_tensors_default_hooks(True) is None


# FSDP


class FSDPHooks:
    """The two hooks with which FSDP gathers a module's weights, and frees them."""

    def __init__(self, module: Any) -> None:
        self._state = module._get_fsdp_state()
        self.before, self.after = self._state._pre_forward, self._state._post_forward

    def take_off(self) -> None:
        """From now on, calling the module runs neither."""
        self._state._pre_forward_hook_handle.remove()
        self._state._post_forward_hook_handle.remove()

    def make_root(self) -> None:
        """Does what the first call of the outermost module would."""
        self._state._lazy_init()

    @property
    def is_root(self) -> bool:
        return bool(self._state._is_root)

    @property
    def casts_output(self) -> bool:
        return self._state._mp_policy.output_dtype is not None


# Modules

WRAPPER_LEVELS = ("_orig_mod", "_checkpoint_wrapped_module")
"""What `torch.compile` and `checkpoint_wrapper` add to the keys of a `state_dict`."""


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or else the module itself."""
    return getattr(model, "_orig_mod", model)


def child(module: nn.Module, name: str) -> nn.Module | None:
    """A registered submodule. Unlike `getattr`, this does not look through wrappers."""
    return module._modules.get(name)


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    """A registered parameter. Unlike `getattr`, this runs none of the module's code."""
    return module._parameters.get(name)


def forward_hook_count(module: nn.Module) -> int:
    return len(module._forward_pre_hooks) + len(module._forward_hooks)


# The dicts among a module's attributes that hold these.
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
SUBMODULES = "_modules"
STATE_DICT_PRE_HOOKS = "_state_dict_pre_hooks"

INITIALISERS = ("reset_parameters", "_reset_parameters")
"""The methods with which torch's layers give their parameters values."""


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm)


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    """Whether the buffer was registered with `persistent=True`."""
    return name not in module._non_persistent_buffers_set


# Optimizers


class TakesGradScale:
    """A base that makes `GradScaler` leave the unscaling and the skipping to an optimizer's `step`."""

    _step_supports_amp_scaling = True


STATE_DICT_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)
"""The attributes in which an optimizer keeps the hooks of `state_dict` and `load_state_dict`."""


# Keys in a scheduler's `state_dict`.
INNER_SCHEDULERS = "_schedulers"
MILESTONES = "_milestones"
ONE_CYCLE_PHASES = "_schedule_phases"
LAST_RATES = "_last_lr"
STEP_COUNT = "_step_count"


def enable_step_hooks(optimizer: Optimizer) -> None:
    """For an optimizer that has not run torch's constructor."""
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    optimizer._patch_step_function()


def load_pre_hooks(optimizer: Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_load_state_dict_pre_hooks.values()


def load_post_hooks(optimizer: Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_load_state_dict_post_hooks.values()


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    return [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning that it stepped before an optimizer whose step was skipped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# Data

LOADER_HOOKS = ("_get_iterator", "_index_sampler", "_auto_collation")
"""Where a subclass of `DataLoader` can change its batches without an `__iter__` of its own."""


# The build


def never_compiled(function: F) -> F:
    """As `torch.compiler.disable`, but without importing the compiler, which takes a second."""
    return cast(F, torch._disable_dynamo(function))


def extension_path() -> str:
    """torch's compiled extension, through which its C interface and OpenMP can be reached."""
    return torch._C.__file__


def cpu_multiplies_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
