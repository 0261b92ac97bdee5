"""Gradient sums under FSDP2, which reduces every backward pass and trusts all workers to have done the same.

It matches gradients between workers by position alone, so a worker that skips a parameter or a block silently
mixes them up. A skipped parameter gets zeros here, and a skipped block is an error.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from samestep.nested import tensors_in
from samestep.parallel.sums import Sums, can_train, indices_of, mask_of, weigh
from samestep.scalars import Scalar, is_one
from samestep.tensors import trainable
from samestep.workers import Workers

_UPDATE = "the update"


class ShardedSums(Sums):
    needs_every_backward = True

    def __init__(self, workers: Workers, accum_dtype: torch.dtype | None) -> None:
        super().__init__(accum_dtype)
        self._workers = workers
        self._events = [_UPDATE]
        self._weight: Scalar = 1.0
        self._wholes: list[torch.Tensor] = []
        self._used: set[torch.Tensor] = set()

    def guard(self, unit: Any, places: list[tuple[nn.Module, str]], is_root: bool) -> None:
        """Watches one sharded module, whose own parameters are at `places`. Its hooks run ahead of FSDP's."""
        name = f"{type(unit).__name__} (sharded module {len(self._events) // 3})"
        first = len(self._events)
        self._events += [f"the forward pass of {name}", f"the end of {name}", f"the backward pass of {name}"]
        # FSDP makes the whole parameters once. Left to the first forward pass, that may be under inference_mode.
        unit.unshard()
        wholes = [getattr(*place) for place in places]
        unit.reshard()
        self._wholes += wholes
        for whole, place in dict(zip(wholes, places, strict=True)).items():
            if can_train(whole):
                with trainable(whole):
                    whole.register_hook(partial(self._on_whole_gradient, getattr(*place)))

        @torch.compiler.disable
        def before_forward(module: nn.Module, args: Any) -> None:
            self._agree(first)

        @torch.compiler.disable
        def after_forward(module: nn.Module, args: Any, output: Any) -> None:
            if is_root:
                self._agree(first + 1)
            outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
            if outputs and torch.is_grad_enabled():
                torch.autograd.graph.register_multi_grad_hook(outputs, before_backward, mode="any")

        def before_backward(gradient: torch.Tensor) -> None:
            self._agree(first + 2)
            for whole in wholes:
                if whole.requires_grad and whole.grad is None:
                    whole.grad = torch.zeros_like(whole)

        unit.register_forward_pre_hook(before_forward, prepend=True)
        unit.register_forward_hook(after_forward, prepend=True)

    def backward(self, loss: torch.Tensor, factor: Scalar, place: int, is_last: bool) -> None:
        self._weight = factor  # Workers' factors differ, so each applies its own before FSDP adds them up.
        try:
            super().backward(loss, 1.0, place, is_last)
        finally:
            self._weight = 1.0
        if any(whole.grad is not None for whole in self._wholes):
            raise RuntimeError(
                "FSDP left a gradient unreduced, as it does when reentrant activation checkpointing runs one block "
                "twice: checkpoint with use_reentrant=False, and leave FSDP's gradient sync switched on"
            )

    def flags(self) -> tuple[int, int]:
        super().flags()
        self._agree(0)
        return mask_of(self.index[shard] for shard in self._used), len(self.parameters)

    def reduce(self, flags: int, wanted: int) -> None:
        for index in indices_of(wanted & ~flags):
            self.parameters[index].grad = None

    def clear(self, stepped: str = "") -> None:
        super().clear()
        self._used = set()

    def _on_whole_gradient(self, shard: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or self._sums is None:
            return None
        if isinstance(self._weight, torch.Tensor) or self._weight != 0:
            self._used.add(shard)
        return None if is_one(self._weight) else weigh(gradient.clone(), self._weight)

    def _agree(self, event: int) -> None:
        events = self._workers.exchange("a sharded module", event)
        for rank, other in enumerate(events):
            if other != events[0]:
                raise RuntimeError(
                    f"under strategy='fsdp' all workers must run the same modules, but worker 0 is at "
                    f"{self._events[events[0]]} and worker {rank} at {self._events[other]}: name in "
                    "strategy_kwargs={'shard': [...]} only classes that every batch uses, or use strategy='zero'"
                )
