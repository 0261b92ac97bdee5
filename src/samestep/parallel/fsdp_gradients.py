"""Gradients under FSDP2, which reduces every backward pass and trusts all workers to have done the same.

It matches gradients between workers by position alone, so a worker that skips a parameter would silently mix them
up. Such a parameter gets zeros here.
"""

import weakref
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.dividing import round_of
from samestep.optim.core.shards import placed_like
from samestep.parallel.flat import BUCKET_BYTES, in_buckets
from samestep.parallel.fsdp_collectives import GatherNothing, GatherWeights, Lockstep, ScatterGradients, SwapGradients
from samestep.parallel.fsdp_mesh import grid_of
from samestep.parallel.fsdp_units import Calls, Listener, Tied, Unit, hooks_of
from samestep.parallel.gradients import Backward, Gradients, Tally, Turn, can_train, weighed
from samestep.parallel.pipeline import Pipeline
from samestep.parallel.sharding import Sharding
from samestep.parallel.sums import Lane, indices_of
from samestep.scalars import is_one
from samestep.tensors import fingerprint, return_freed_memory, trainable
from samestep.torch_private import copy_each, local_shard
from samestep.workers import Workers
from samestep.workers.messages import wait

_OUTSIDE_BACKWARD = (
    "a weight's gradient was asked for outside engine.backward. In the place of loss.backward(), call "
    "engine.backward(loss) instead. torch.autograd.grad cannot take a weight under strategy='fsdp', where the script "
    "sees only shards that are not in the graph: take the gradient of an activation, or use strategy='zero'"
)


class WholeGradients(Pipeline):
    """For replicas of one worker each, which need no FSDP. It refuses what would fail on more workers."""

    def guard(self, parameter: Tensor) -> None:
        if can_train(parameter):
            with trainable(parameter):
                parameter.register_hook(partial(_refuse_outside_backward, weakref.ref(self)))


def _refuse_outside_backward(owner: "weakref.ref[Gradients]", gradient: Tensor | None = None) -> None:
    if (gradients := owner()) is not None and gradients._running is None:
        raise RuntimeError(_OUTSIDE_BACKWARD)


class ShardedGradients(Gradients):
    reduces_every_backward = True
    runs_every_backward = True

    def __init__(self, workers: Workers, sharding: Sharding, bitwise: bool) -> None:
        super().__init__(workers, sharding, bitwise)
        self.grid = grid_of(workers, sharding.plan.axes)
        self._lockstep = Lockstep.for_new_engine(workers)
        self._units: list[Unit] = []
        self._roots: list[Unit] = []
        self._addends: Tensor | None = None  # with bitwise: a row from each worker, for the shards yet to arrive
        self._computed: set[Tensor] = set()  # the whole parameters that have had a gradient in this backward pass
        asked = partial(_refuse_outside_backward, weakref.ref(self))
        listener = Listener(lambda: self.checking, self._is_in_backward, self._reach, self._note_written, asked)
        self._calls = Calls(workers, bitwise, listener)

    def guard(self, units: Sequence[Unit]) -> None:
        """Watches the units of one model, of which the last is the model itself."""
        self._units += units
        self._roots.append(units[-1])
        for unit in units:
            # FSDP makes the whole parameters once. Left to the first forward pass, that may be under inference_mode.
            unit.module.set_custom_all_gather(GatherNothing(self._lockstep, unit.name))
            unit.module.unshard()
            wholes = [getattr(*place) for place in unit.places]
            unit.module.reshard()
            if self._workers.device.type == "cpu":
                return_freed_memory()
            self._set_collectives(unit)
            unit.shards = {whole: getattr(*place) for whole, place in zip(wholes, unit.places, strict=True)}
            for whole, shard in unit.shards.items():
                if can_train(whole):
                    with trainable(whole), trainable(shard):
                        whole.register_hook(partial(self._on_whole_gradient, unit, whole))
                        shard.register_hook(partial(self._on_shard_gradient, shard))
        self._calls.watch(units)

    def reshard(self) -> None:
        for unit in self._units:
            if unit.is_held:
                unit.hold(False)
            unit.module.reshard()

    def backward(self, job: Backward) -> None:
        assert job.loss is not None
        with torch.enable_grad():
            tokens = [self._calls.wake(unit) for unit in self._units if unit.is_held]
            tokens += [unit.signal for unit in self._units if unit.signal is not None]
            job = job._replace(loss=Tied.apply(job.loss, None, *tokens)) if tokens else job
        try:
            super().backward(job)
            if any(whole.grad is not None for unit in self._units for whole in unit.shards):
                raise RuntimeError(
                    "FSDP left a gradient unreduced, as it does when reentrant activation checkpointing runs one block "
                    "twice: checkpoint with use_reentrant=False, and leave FSDP's gradient sync switched on"
                )
        except BaseException:
            self._forget_backward()
            raise
        finally:
            self._computed, self._addends = set(), None
            for unit in self._units:
                if unit.has_begun:  # Any other signal is for a graph whose backward pass is yet to come.
                    unit.has_begun, unit.signal = False, None

    def reduce(self, tally: Tally, wanted: int) -> None:
        self.reshard()  # A whole copy that a forward pass left behind would miss the update.
        taken = ((index, self._reduced.take(index)) for index in indices_of(tally.present & wanted))
        totals = {index: total for index, total in taken if total is not None}
        if self.grid.replicas is not None and not self._bitwise:
            self._add_up_replicas(list(totals.values()))
        for index, total in totals.items():
            parameter = self._sharding.parameters[index]
            parameter.grad = placed_like(total, parameter)

    def _set_collectives(self, unit: Unit) -> None:
        unit.module.set_custom_all_gather(GatherWeights(self._lockstep, unit.name))
        if self._bitwise:
            everyone, keep = self._workers.group_for(self._workers.device), partial(setattr, self, "_addends")
            unit.module.set_custom_reduce_scatter(SwapGradients(self._lockstep, unit.name, everyone, keep))
        else:
            unit.module.set_custom_reduce_scatter(ScatterGradients(self._lockstep, unit.name))

    def _is_in_backward(self) -> bool:
        return self._running is not None

    def _reach(self, unit: Unit, versions: int) -> None:
        if versions != unit.versions():
            self.doubts.add(
                f"the weights of {unit.name} changed between its forward and its backward pass. Under strategy='fsdp' "
                "the backward pass gathers the new ones, so its gradients are wrong: run the forward pass again"
            )
        if self._running is not None:
            self._begin(unit)
        elif torch.is_grad_enabled():
            unit.hold(True)  # create_graph=True: the new nodes use the weights, and have no hook to gather them.

    def _begin(self, unit: Unit) -> None:
        """Gives each parameter zeros that take no memory, until its gradient comes."""
        if self._bitwise and unit.has_begun:
            return
        unit.has_begun = True
        zeros: dict[torch.dtype, Tensor] = {}
        for whole in unit.shards:
            if whole.requires_grad and whole.grad is None:
                if whole.dtype not in zeros:
                    zeros[whole.dtype] = whole.new_full((), -0.0)
                whole.grad = zeros[whole.dtype].expand(whole.shape)

    def _on_whole_gradient(self, unit: Unit, whole: Tensor, gradient: Tensor | None) -> Tensor | None:
        """Workers' factors differ, so each applies its own before FSDP adds them up."""
        if self._running is None:
            raise RuntimeError(_OUTSIDE_BACKWARD)
        if gradient is None:
            return None
        shard, factor = unit.shards[whole], self._running.factor
        if self._bitwise:
            self._check_bitwise(unit, whole, gradient)
        if unit.is_held:
            self._begin(unit)
        if gradient.is_sparse and (whole.grad is None or not any(whole.grad.stride())):
            whole.grad = torch.full_like(whole, -0.0)  # FSDP takes only dense ones.
        elif whole.grad is not None and not any(whole.grad.stride()):
            whole.grad = None
        for hook in hooks_of(shard):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        if not isinstance(factor, Tensor) and factor == 0:
            return weighed(gradient, torch.zeros(())) if gradient.is_sparse else torch.full_like(gradient, -0.0)
        self._present.add(self._sharding.index[shard])
        if self.work is not None:
            self.work = fingerprint(gradient, self.work)
        return gradient if is_one(factor) else weighed(gradient, factor)

    def _on_shard_gradient(self, shard: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            raise RuntimeError(
                f"the loss uses {self._name(shard)} outside a forward pass. Under strategy='fsdp' that is a shard, "
                "whose gradient would miss the other workers' samples: compute the term in the forward method of the "
                "module that has the weight, or use the optimizer's weight_decay"
            )

    def _check_bitwise(self, unit: Unit, whole: Tensor, gradient: Tensor) -> None:
        if gradient.is_sparse:
            problem = "is sparse: leave out sparse=True"
        elif whole in self._computed:
            problem = "comes in several parts, as under reentrant activation checkpointing: pass use_reentrant=False"
        elif not (unit.has_begun or unit.is_held):
            problem = "does not come through a module's call: use the weight in a forward method, and return the result"
        else:
            self._computed.add(whole)
            return
        self.doubts.add(
            f"with bitwise=True under strategy='fsdp', the gradient of {self._name(unit.shards[whole])} {problem}, "
            "or use strategy='zero'"
        )

    def _forget_backward(self) -> None:
        """Or what a failed backward pass left behind would be added to the next."""
        for unit in self._units:
            unit.has_begun, unit.signal = False, None
            for whole in unit.shards:
                whole.grad = None
        for root in self._roots:
            if hasattr(root.module, "reset_iter_state") and root.hooks.is_root:  # New in torch 2.13.
                root.module.reset_iter_state()

    def _add_up_replicas(self, totals: list[Tensor]) -> None:
        for bucket in in_buckets(((each, each.dtype, each.nbytes) for each in totals if each.numel()), BUCKET_BYTES):
            flat = torch.cat([each.flatten() for each in bucket]).to(self._workers.device)
            wait(dist.all_reduce(flat, group=self.grid.replicas, async_op=True))
            runs = flat.split([each.numel() for each in bucket])
            copy_each(bucket, [run.view(each.shape) for run, each in zip(runs, bucket, strict=True)])

    def _queue_size(self) -> int:
        return 0  # `_addends` are those of the latest reduction.

    def _arrive(self, index: int, gradient: Tensor, turn: Turn) -> None:
        own = local_shard(gradient)
        if self._addends is None:
            self._reduced.add(index, self._converted(index, own), Lane(), 0)
            return
        if turn.lane.arrival:
            self.doubts.add(
                f"with bitwise=True under strategy='fsdp', the gradient of {self._sharding.plan.entries[index].name} "
                "was reduced twice in one backward pass: call engine.backward in the order of the forward passes"
            )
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
        self.doubts.add(
            f"the forward pass writes to {self._name(shard)}, as nn.Embedding(max_norm=...) does. Under "
            "strategy='fsdp' it has only a passing copy, so the change is lost: make it between steps, under "
            "torch.no_grad()"
        )

    def _name(self, shard: Tensor) -> str:
        return self._sharding.plan.entries[self._sharding.index[shard]].name

    def _shard_group(self, device: torch.device) -> "dist.ProcessGroup":
        return super()._shard_group(device) if self.grid.replicas is None else self.grid.mesh.get_group()

    def _own_part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        return local_shard(whole)

    def _has_owners(self) -> bool:
        return True
