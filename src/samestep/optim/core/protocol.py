"""The methods that our optimizers and wrapped ones have beyond torch's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from samestep import torch_private
from samestep.kernels import memory
from samestep.optim.core import shards
from samestep.scalars import Scalar
from samestep.tensors import is_dtensor

Group = dict[str, Any]


class Capabilities(NamedTuple):
    """What an optimizer takes."""

    half_weights: bool
    """16-bit weights, without losing small updates."""
    scale: bool
    """`step(scale=)`."""
    groups: bool
    """`step(groups=)`."""
    flat_params: bool
    """Many parameters in one flat tensor, with the same result as apart."""


class Driver(Protocol):
    """An engine that an optimizer is prepared with, as the optimizer sees it."""

    @property
    def shares_gradients(self) -> bool:
        """Whether it adds up the workers' gradients, so that all have the same weights."""

    def unscale(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Makes `.grad` the step's mean gradient."""


class ProtocolOptimizer(torch.optim.Optimizer):
    """A torch optimizer with gradient scaling, clipping and a few conveniences."""

    group: "dist.ProcessGroup | None" = None
    """The workers that hold copies of these parameters. `None` is all of them."""

    _pending: dict[int, Scalar]
    """For each param group's index, the factor that its gradients have yet to be multiplied by."""

    _driver: Callable[[], Driver | None] = staticmethod(lambda: None)
    """A weak reference, so that an optimizer whose engine is gone works by itself again."""

    @property
    def capabilities(self) -> Capabilities:
        """What this optimizer takes: `half_weights`, `scale`, `groups` and `flat_params`."""
        raise NotImplementedError

    @property
    def params(self) -> list[Tensor]:
        """The parameters of all groups, in order."""
        return [param for group in self.param_groups for param in group["params"]]

    def get_lr(self) -> float:
        """The first group's learning rate."""
        return float(self.param_groups[0]["lr"])

    def set_lr(self, lr: Scalar) -> None:
        """Sets every group's learning rate. A tensor is filled in place, so a captured CUDA graph sees the change."""
        if not isinstance(lr, Tensor) and not lr >= 0:
            raise ValueError(f"Invalid learning rate: {lr}. It must be 0 or more")
        for group in self.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr

    def multiply_grads(self, c: Scalar) -> None:
        """Has the next step multiply the gradients by `c`. `.grad` does not change, and `zero_grad` forgets `c`."""
        self._pending = {index: self._pending.get(index, 1.0) * c for index in range(len(self.param_groups))}

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Has the next step clip the gradients to this norm, and returns their norm, with any pending factor.

        `aggregate_norm_fn` turns this optimizer's norm into the one to clip by, for instance over a model's stages.
        If the norm is not finite, the next step is skipped.
        """
        if not max_norm > 0:
            raise ValueError(f"max_norm must be positive, got {max_norm}: pass math.inf to measure without clipping")
        if (driver := self._driver()) is not None:
            driver.unscale([self])
        norm = self._grad_norm(range(len(self.param_groups)))
        if aggregate_norm_fn is not None:
            norm = torch.as_tensor(aggregate_norm_fn(norm))
        self.multiply_grads(clip_factor(norm, max_norm))
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients and any pending factor."""
        self._pending = {}
        super().zero_grad(set_to_none)

    def memory(self) -> int:
        """The bytes of state that this worker holds."""
        return sum(shards.local(tensor).nbytes for tensor in _tensors(self.state))

    @torch.no_grad()
    def all_reduce_grads(self) -> None:
        """Replaces each gradient with its mean over the workers. One that only some have counts as 0 on the others."""
        if (driver := self._driver()) is not None:
            driver.unscale([self])
        if (workers := self._worker_count()) == 1 or self._is_reduced_by_driver():
            return
        params = [param for param in self.params if not is_dtensor(param)]
        for param in self._on_any_worker(params, [param.grad is not None for param in params]):
            if param.grad is None:
                param.grad = torch.zeros_like(param, dtype=param.grad_dtype or param.dtype)
            elif param.grad.layout != torch.strided:
                param.grad = param.grad.to_dense()
            else:
                param.grad = memory.plain(param.grad)
            param.grad.copy_(self._mean(param.grad, workers))

    @torch.no_grad()
    def average_params(self) -> None:
        """Replaces each parameter with its mean over the workers, as in local SGD."""
        if (workers := self._worker_count()) > 1 and not self._is_reduced_by_driver():
            for group in self.param_groups:
                for param in group["params"]:
                    if not is_dtensor(param):
                        self._average_param(group, param, workers)

    def _average_param(self, group: Group, param: Tensor, workers: int) -> None:
        param.copy_(self._mean(param, workers))

    def _is_reduced_by_driver(self) -> bool:
        driver = self._driver()
        return driver is not None and driver.shares_gradients

    def _worker_count(self) -> int:
        return dist.get_world_size(self.group) if dist.is_available() and dist.is_initialized() else 1

    def _mean(self, tensor: Tensor, workers: int) -> Tensor:
        """Summed in at least float32, and in place where the tensor allows."""
        total = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()
        dist.all_reduce(total, group=self.group)
        return total.div_(workers)

    def _on_any_worker(self, params: list[Tensor], here: list[bool]) -> list[Tensor]:
        """The parameters for which any worker says True."""
        if not params:
            return []
        counts = torch.tensor(here, dtype=torch.int32, device=params[0].device)
        dist.all_reduce(counts, group=self.group)
        return [param for param, count in zip(params, counts.tolist(), strict=True) if count]

    def _grad_norm(self, indices: Iterable[int]) -> Tensor:
        """The norm of these groups' gradients, times their pending factors."""
        groups = {index: self.param_groups[index] for index in indices}
        backend = self.defaults.get("backend")
        if not self._pending or not groups:
            return shards.squared_grad_norm([p for group in groups.values() for p in group["params"]], backend).sqrt()
        parts = [
            shards.squared_grad_norm(group["params"], backend) * self._pending.get(index, 1.0) ** 2
            for index, group in groups.items()
        ]
        return sum(parts[1:], parts[0]).sqrt()

    def _chosen(self, groups: Iterable[int | str] | int | str | None) -> list[int]:
        """The indices of the groups that `step(groups=)` means."""
        count = len(self.param_groups)
        if groups is None:
            return list(range(count))
        names = [group.get("name") for group in self.param_groups]
        chosen = set()
        for wanted in [groups] if isinstance(groups, int | str) else groups:
            if isinstance(wanted, str) and wanted in names:
                chosen |= {index for index, name in enumerate(names) if name == wanted}
            elif isinstance(wanted, int) and -count <= wanted < count:
                chosen.add(wanted % count)
            else:
                raise ValueError(
                    f"there is no param group {wanted!r}: give an index below {count} or the value of a group's "
                    f"'name' key, here one of {[name for name in names if name is not None]}"
                )
        return sorted(chosen)

    def _check_overrides(self, overrides: Mapping[str, Any] | None) -> None:
        known = {key for group in self.param_groups for key in group} - {"params", "param_names"}
        if unknown := sorted(set(overrides or ()) - known - {"initial_lr"}):
            raise ValueError(f"cannot override {unknown}: this optimizer's groups have {sorted(known)}")


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """torch's clip coefficient, but NaN if the norm is not finite."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0) + norm * 0


def checked_scale(scale: Scalar) -> Scalar:
    """A tensor may hold anything, and skips the step if it is 0 or not finite. Such a plain number is a mistake."""
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must be one number, got a tensor of shape {tuple(scale.shape)}")
    elif scale == 0 or not math.isfinite(scale):
        raise ValueError(f"gradients are divided by scale, so it must be finite and not 0, got {scale}")
    return scale


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield from (
            (torch_private.sparse_indices(value), torch_private.sparse_values(value)) if value.is_sparse else (value,)
        )
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _tensors(item)
    elif hasattr(value, "state_dict"):
        yield from _tensors(value.state_dict())
