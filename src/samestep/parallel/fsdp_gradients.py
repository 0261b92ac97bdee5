"""Gradients under FSDP2, which reduces every backward pass and trusts all workers to have done the same.

It matches gradients between workers by position alone, so a worker that skips a parameter would silently mix them
up. Such a parameter gets zeros here.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.dividing import round_of
from samestep.nested import tensors_in
from samestep.parallel.fsdp_collectives import GatherWeights, Lockstep, ScatterGradients
from samestep.parallel.gradients import Backward, Gradients, Tally, Turn, can_train, weighed
from samestep.parallel.sharding import Sharding
from samestep.parallel.sums import Lane, indices_of
from samestep.scalars import is_one
from samestep.tensors import fingerprint, trainable
from samestep.torch_private import local_shard
from samestep.workers import Workers


class ShardedGradients(Gradients):
    reduces_every_backward = True
    runs_every_backward = True

    def __init__(self, workers: Workers, sharding: Sharding, bitwise: bool) -> None:
        super().__init__(workers, sharding, bitwise)
        self._lockstep = Lockstep(workers)
        self._units: list[Any] = []
        self._wholes: list[Tensor] = []
        self._addends: Tensor | None = None  # with bitwise: a row from each worker, for the shards yet to arrive

    def guard(self, unit: Any, name: str, places: list[tuple[nn.Module, str]]) -> None:
        """Watches one sharded module, whose own parameters are at `places`."""
        self._units.append(unit)
        unit.set_custom_all_gather(GatherWeights(self._lockstep, name))
        keep = partial(setattr, self, "_addends") if self._bitwise else None
        unit.set_custom_reduce_scatter(ScatterGradients(self._lockstep, name, keep))
        # FSDP makes the whole parameters once. Left to the first forward pass, that may be under inference_mode.
        unit.unshard()
        wholes = [getattr(*place) for place in places]
        unit.reshard()
        self._wholes += wholes
        shards = {whole: getattr(*place) for whole, place in zip(wholes, places, strict=True)}
        for whole, shard in shards.items():
            if can_train(whole):
                with trainable(whole):
                    whole.register_hook(partial(self._on_whole_gradient, shard))
        before: dict[Tensor, int] = {}

        @torch.compiler.disable
        def before_forward(module: nn.Module, args: Any) -> None:
            if self.checking:
                before.update({whole: fingerprint(whole) for whole in shards})

        @torch.compiler.disable
        def after_forward(module: nn.Module, args: Any, output: Any) -> None:
            while before:
                whole, known = before.popitem()
                if fingerprint(whole) != known:
                    self._note_written(shards[whole])
            outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
            if outputs and torch.is_grad_enabled():
                torch.autograd.graph.register_multi_grad_hook(outputs, before_backward, mode="any")

        def before_backward(gradient: Tensor) -> None:
            for whole in shards:
                if whole.requires_grad and whole.grad is None:
                    whole.grad = torch.full_like(whole, -0.0)

        # Between FSDP's own two hooks, where the weights are whole.
        unit.register_forward_pre_hook(before_forward)
        unit.register_forward_hook(after_forward, prepend=True)

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def backward(self, job: Backward) -> None:
        super().backward(job)
        if any(whole.grad is not None for whole in self._wholes):
            raise RuntimeError(
                "FSDP left a gradient unreduced, as it does when reentrant activation checkpointing runs one block "
                "twice: checkpoint with use_reentrant=False, and leave FSDP's gradient sync switched on"
            )

    def reduce(self, tally: Tally, wanted: int) -> None:
        self.reshard()  # A whole copy that a forward pass left behind would miss the update.
        for index in indices_of(tally.present & wanted):
            parameter: Any = self._sharding.parameters[index]
            if (total := self._reduced.take(index)) is not None:
                layout = {"shape": parameter.shape, "stride": parameter.stride()}
                gradient = DTensor.from_local(total, parameter.device_mesh, parameter.placements, **layout)
                parameter.grad = gradient if gradient.device == parameter.device else gradient.to(parameter.device)

    def _on_whole_gradient(self, shard: Tensor, gradient: Tensor | None) -> Tensor | None:
        """Workers' factors differ, so each applies its own before FSDP adds them up."""
        if gradient is None or self._running is None:
            return None
        factor = self._running.factor
        if not isinstance(factor, Tensor) and factor == 0:
            return torch.full_like(gradient, -0.0)
        self._present.add(self._sharding.index[shard])
        if self.work is not None:
            self.work = fingerprint(gradient, self.work)
        return None if is_one(factor) else weighed(gradient, factor)

    def _arrive(self, index: int, gradient: Tensor, turn: Turn) -> None:
        own = local_shard(gradient)
        if self._addends is None:
            self._reduced.add(index, self._converted(index, own), Lane(), 0)
            return
        # FSDP lays the shards end to end, each padded to the longest, and hands them over in that order.
        entry = self._sharding.plan.entries[index]
        padded = len(self._sharding.plan.state_rows(index, 0)) * entry.row_length
        rows, rest = self._addends[:, : own.numel()], self._addends[:, padded:]
        self._addends = rest if rest.numel() else None
        present, place = round_of(turn.counts, turn.number)
        dtype = self._sharding.plan.gradient_dtype(index)
        for number, row in enumerate(row for row, has_one in zip(rows, present, strict=True) if has_one):
            self._reduced.add(index, row.view(own.shape).to(own.device, dtype, copy=True), turn.lane, place + number)

    def _note_written(self, shard: Tensor) -> None:
        name = self._sharding.plan.entries[self._sharding.index[shard]].name
        self.doubts.add(
            f"the forward pass writes to {name}, as nn.Embedding(max_norm=...) does. Under strategy='fsdp' it has only "
            "a passing copy, so the change is lost: make it between steps, under torch.no_grad()"
        )

    def _own_part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        return local_shard(whole)

    def _has_owners(self) -> bool:
        return True
