"""The base of our optimizers: everything about a step except its formula."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from samestep import torch_private
from samestep.kernels.kernel import Numbers, proceeds
from samestep.kernels.rules import Rule
from samestep.optim import loading, options
from samestep.optim.protocol import Capabilities, Group, ProtocolOptimizer, checked_scale, clip_factor
from samestep.optim.runner import Runner
from samestep.optim.state import State, StateDtype, Storage
from samestep.scalars import Scalar

_grad = attrgetter("grad")


class BaseOptimizer(ProtocolOptimizer):
    """A subclass says which state it keeps (`_states`) and runs its rule on a group (`_update`).

    A parameter's state holds `step` and, in the formats that the group asks for, tensors whose first dimension is
    the parameter's: rows of them are the state of those rows.
    """

    elementwise: ClassVar[bool] = True
    """Whether any rows of a parameter can be updated without the others."""
    all_states: ClassVar[tuple[State, ...]] = ()
    """Every state that some options call for."""
    telling_options: ClassVar[tuple[str, ...]] = ()
    """Keys that a saved param group has only if it comes from this kind of optimizer."""

    clips_itself = True
    """False where the caller folds `max_grad_norm` into `scale`."""
    absorbs_gradients = False
    """Whether gradients go into the state during the backward pass, and never stay in `.grad`."""
    absorb_scale = 1.0
    """What gradients are divided by as they are absorbed."""

    _runners: dict[Hashable, tuple[Any, Runner]]
    _indices: dict[int, int]
    _pickled: ClassVar[tuple[str, ...]] = ("max_grad_norm", "rows", "_pending")
    _takes_sparse: ClassVar[bool] = False
    # GradScaler then leaves the unscaling and the skipping to `step`.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        state_dtype: StateDtype = torch.float32,
        max_grad_norm: float | None = None,
        master_bits: int = 32,
        backend: str | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, got {max_grad_norm}: pass None for no clipping")
        self.max_grad_norm = max_grad_norm
        self.rows: dict[Tensor, range] = {}
        """For a parameter in it, the only rows that this worker updates and holds state for."""
        self._pending = {}
        self._forget_plans()
        defaults = defaults | {"state_dtype": state_dtype, "master_bits": master_bits, "backend": backend}
        self._check_group(defaults)
        super().__init__(params, defaults)

    def _states(self, group: Group) -> tuple[State, ...]:
        """The state that this group's options call for."""
        return self.all_states

    def _update(self, group: Group, params: list[Tensor], grads: list[Tensor], scaling: Numbers) -> None:
        """Updates these parameters of a group from their gradients times `scaling["factor"] / scaling["scale"]`.

        Unless `proceeds(scale, factor)`, nothing may change. That has been checked already if both are on the CPU.
        """
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        """Raises if a group's options make no sense."""
        options.check_common(group, self.all_states)

    def _recheck_group(self, group: Group) -> None:
        """The same for a group that has been in use, whose rate is a scheduler's: OneCycleLR can end just below 0."""
        self._check_group(group | {"lr": 0.0})

    def _conform(self, group: Group, storage: Storage, *, copy: bool = False) -> None:
        """Gives one parameter the state that the group calls for. With `copy`, it has just been loaded."""
        present = tuple(state for state in self.all_states if storage.stored_format(state) is not None)
        storage.conform(tuple(dict.fromkeys(self._states(group) + present)), copy=copy)

    def _check_loaded(self, group: Group, storage: Storage) -> None:
        """Raises ValueError if the values cannot be this parameter's state."""
        loading.check_values(storage, self.all_states, required=("step",))

    def _merged_group(self, current: Group, saved: Group) -> Group:
        """A group's options after a load. How state is stored remains this optimizer's choice."""
        kept = {key: current[key] for key in ("state_dtype", "master_bits", "backend")}
        return {key: current[key] for key in (*self.defaults, "param_names") if key in current} | saved | kept

    @property
    def capabilities(self) -> Capabilities:
        """What this optimizer takes: `half_weights`, `scale`, `groups` and `flat_params`."""
        return Capabilities(True, not self.absorbs_gradients, True, self.elementwise)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. It may have its own `state_dtype`, `master_bits` and `backend`, and a `name`."""
        if isinstance(param_group, dict):
            if "max_grad_norm" in param_group:
                raise ValueError("max_grad_norm clips all groups together: pass it to the optimizer, not in a group")
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        self._forget_plans()

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        scale: Scalar = 1.0,
        groups: Iterable[int | str] | None = None,
    ) -> Any:
        """Updates the parameters that have a gradient, and returns what `closure` returns.

        Args:
            closure: computes the loss and the gradients.
            scale: gradients are divided by it. A tensor that is 0 or not finite skips the step, with no wait for a GPU.
            groups: the indices or names of the param groups to update; by default all.
        """
        scale, chosen, loss = checked_scale(scale), self._chosen(groups), None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(bool(self.defaults.get("differentiable"))):
            self._step(scale, chosen)
        return loss

    @torch_private.never_compiled
    def _step(self, scale: Scalar, chosen: list[int]) -> None:
        work = [(index, *self._with_gradients(self.param_groups[index])) for index in chosen]
        if (grad_scale := getattr(self, "grad_scale", None)) is not None:
            scale = scale * grad_scale
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            scale = scale * torch.where(found_inf != 0, math.nan, 1.0).double()
        clip: Scalar = 1.0
        if self.max_grad_norm is not None and self.clips_itself:
            clip = clip_factor((self._grad_norm(chosen) / scale).abs(), self.max_grad_norm)
        for index, params, grads in work:
            scaling = {"scale": _on_host(scale), "factor": _on_host(self._pending.pop(index, 1.0) * clip), "salt": 0}
            decided = not any(isinstance(number, Tensor) for number in scaling.values())
            if params and (not decided or proceeds(scaling["scale"], scaling["factor"])):
                self._update(self.param_groups[index], params, grads, scaling)

    def _with_gradients(self, group: Group) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters of a group that this worker updates now, each once, and their gradients."""
        params = group["params"]
        grads = list(map(_grad, params))
        if self.rows or type(None) in set(map(type, grads)) or len(set(map(id, params))) < len(params):
            params = [p for p in dict.fromkeys(params) if p.grad is not None and self.rows.get(p, True)]
            grads = list(map(_grad, params))
        # An elementwise update goes straight to `_run`, which notices a sparse gradient at no cost.
        if not self.elementwise:
            self._check_dense(grads)
        return params, grads

    def _check_dense(self, grads: Sequence[Tensor]) -> None:
        if not self._takes_sparse and any(grad.layout != torch.strided for grad in grads):
            raise RuntimeError(
                f"{type(self).__name__} does not support sparse gradients: build the embedding with sparse=False, "
                "or give its weight to SGD or torch.optim.SparseAdam"
            )

    def _run(
        self,
        rule: Rule,
        group: Group,
        params: Sequence[Tensor],
        grads: Sequence[Tensor] | None,
        numbers: Numbers,
        *,
        states: tuple[State, ...] | None = None,
        taken: Tensor | None = None,
        key: Hashable = None,
    ) -> Tensor:
        """Runs a rule on the weights, the gradients (whole, like `.grad`) and the state, and returns its sums.

        `states` are those that the rule works on, by default all of the group's. `key` tells apart calls that run one
        rule on different parameters of one group, so that each keeps its plan.
        """
        states = self._states(group) if states is None else states
        settings = states, group["state_dtype"], group["master_bits"], group["backend"], len(self.rows)
        known, runner = self._runners.get((rule, id(group), key), (None, None))
        if runner is None or known != settings:
            runner = Runner(rule, states, self.rows)
            self._runners[rule, id(group), key] = copy.deepcopy(settings), runner
        values = list(map(self.state.__getitem__, params))
        if not runner.follow(params, grads, values):
            self._recheck_group(group)
            self._check_dense(grads or ())
            runner.plan(params, grads, values, partial(self._conformed, group))
        return runner.run(params, numbers, taken)

    def _storage(self, group: Group, param: Tensor, values: dict[str, Any]) -> Storage:
        if id(param) not in self._indices:
            self._indices = {id(each): index for index, each in enumerate(self.params)}
        return Storage(param, values, group, self.rows.get(param), self._indices[id(param)])

    def _conformed(self, group: Group, param: Tensor) -> Storage:
        """Access to a parameter's state, which is created or converted if need be."""
        if param.is_cuda and not self.state[param] and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "this step would create optimizer state inside a CUDA graph, and each replay would reset it: "
                "take one ordinary step, with every gradient present, before capturing"
            )
        storage = self._storage(group, param, self.state[param])
        try:
            self._conform(group, storage)
        except ValueError as error:
            raise ValueError(
                f"the state of {loading.name_of(group, storage)} does not fit it: {error}. "
                "After resizing a parameter, resize its state too or delete optimizer.state[param]"
            ) from None
        return storage

    def _average_param(self, group: Group, param: Tensor, workers: int) -> None:
        if param in self.rows:
            super()._average_param(group, param, workers)
        else:
            storage = self._storage(group, param, self.state.get(param, {}))
            mean = self._mean(storage.read_weight(), workers)
            # Without state on every worker, only rounding to nearest gives them all the same weights.
            storage.write_weight(mean) if "weight_rest" in storage.values else param.copy_(mean)

    def load_state_dict(self, state_dict: dict[str, Any], overrides: Mapping[str, Any] | None = None) -> None:
        """Loads a copy of a state, converted to this optimizer's formats. If it is refused, nothing has changed.

        `overrides` replace the stored hyperparameters of every group.
        """
        loading.load(self, state_dict, overrides)

    def _forget_plans(self) -> None:
        self._runners, self._indices = {}, {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_plans()


def _on_host(number: Scalar) -> Scalar:
    """The number itself, unless reading it would wait for a device or cut it from a graph."""
    return number.item() if isinstance(number, Tensor) and number.is_cpu and not number.requires_grad else number
