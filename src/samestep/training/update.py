"""From losses to one update: weigh, reduce, unscale, clip, and skip or step.

The summed gradients are Σ (weight/unit)·loss scale·gradient, where the unit is the global batch's size. Dividing by
what is left of that, and clipping, make one number that the optimizer's kernel applies in its one pass.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from samestep.data.share import MicroBatch
from samestep.kernels.norm import sum_of_squares
from samestep.parallel.strategy import Strategy
from samestep.precision import LossScale
from samestep.scalars import Flag, Scalar, divide, is_not_finite, is_one, where
from samestep.training.focus import Focus
from samestep.training.ledger import Ledger, Totals
from samestep.training.optimizers import Prepared, multiply
from samestep.training.profile import Stopwatch
from samestep.training.result import Skips, StepResult


class Reduced(NamedTuple):
    """Gradients that are summed over the workers, and `scale` times the mean."""

    totals: Totals
    scale: Scalar
    overflowed: Flag = False


class Updater:
    def __init__(
        self,
        strategy: Strategy,
        loss_scale: LossScale,
        stopwatch: Stopwatch,
        bitwise: bool,
        device: torch.device | None,
    ) -> None:
        """`device` is where a step's numbers are kept so that nothing waits for it, or `None` for the host."""
        self.strategy = strategy
        self.focus = Focus()
        self.skips = Skips(device)
        self.optimizers: dict[Optimizer, Prepared] = {}
        self.latest: StepResult | None = None
        self.only_in_steps = "bitwise=True" if bitwise else ""
        """The setting, if any, that rules out training anywhere but in `steps`."""
        self._loss_scale, self._stopwatch, self._bitwise = loss_scale, stopwatch, bitwise
        self._ledger = Ledger(strategy.peers, device)
        self._unscaled: Reduced | None = None
        self._absorbing: list[Prepared] = []

    @property
    def pending(self) -> bool:
        """Whether this worker has called `backward` since the last update."""
        return bool(self._ledger.entries)

    def add_optimizer(self, optimizer: Optimizer, name: str) -> None:
        if getattr(optimizer, "absorbs_gradients", False):
            obstacles = {
                "bitwise=True": self._bitwise,
                "a dynamic loss scale": self._loss_scale.dynamic,
                f"strategy={self.strategy.name!r}": not self.strategy.takes_combined_accum,
            }
            for obstacle in (obstacle for obstacle, present in obstacles.items() if present):
                raise ValueError(f"combined_accum keeps no gradient, which {obstacle} needs: drop one of the two")
        self.optimizers[optimizer] = Prepared(optimizer, name, self.strategy)
        self._absorbing = [each for each in self.optimizers.values() if each.absorbs_gradients]

    def adopt(self, optimizer: Optimizer) -> None:
        self.optimizers[optimizer].refresh()

    @contextmanager
    def plain_batch(self, batch: MicroBatch, unit: float) -> Iterator[None]:
        """Held while the body of a plain loop has `batch`."""
        outer, self.focus.plain, self.focus.plain_unit = self.focus.plain, batch, unit
        try:
            if self.focus.step is None and not self.only_in_steps:
                with self.strategy.buffers.plain_batch(batch.is_filler, self.pending):
                    yield
            else:
                yield
        finally:
            if self.focus.plain is batch:
                self.focus.plain = outer if outer is not None and outer.is_open else None
            batch.is_open = False

    def backward(self, loss: torch.Tensor, weight: Scalar | None) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            given = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"backward needs the loss as a tensor of one element, and got {given}: take its mean")
        if self._unscaled is not None:
            raise RuntimeError("engine.backward came after engine.unscale: call engine.step first, or unscale later")
        batch, unit = self._current_batch()
        key = batch or object()
        size = 1 if batch is None else batch.size
        if self._absorbing:
            self._expect_absorption(batch, unit, weight)
        weight = (
            0.0 if batch and batch.is_filler else self._ledger.checked_weight(key, size if weight is None else weight)
        )
        sums = self.strategy.sums
        if isinstance(weight, torch.Tensor) or weight > 0 or sums.needs_every_backward:
            if not loss.requires_grad:
                raise RuntimeError("this loss has no gradient: compute it outside no_grad, from parameters that train")
            early, late = self._split(weight / unit)
            early = early.to(loss.device) if isinstance(early, torch.Tensor) else early
            scaled = loss if is_one(early) else loss.float() * early if loss.element_size() < 4 else loss * early
            sums.backward(scaled, late, batch.place if batch else 0, batch is None or batch.is_last)
        slot = batch.place - sum(batch.share.counts[: self.strategy.workers.rank]) if batch and self._bitwise else 0
        self._ledger.add(key, weight, unit, loss, slot)

    def unscale(self, optimizers: Sequence[Optimizer]) -> None:
        self._prepared(optimizers)
        if self._unscaled is not None:
            return
        sums = self.strategy.sums
        totals, scale, _ = self._reduce("unscale", (1 << len(sums.parameters)) - 1)
        gradients = [self.strategy.local(p.grad) for p in sums.parameters if p.grad is not None]
        # Checked now, since the user's edits (a clamp) may hide an overflow.
        overflowed = self._loss_scale.enabled and is_not_finite(self._squares(gradients))
        multiply(gradients, where(totals.weight > 0, divide(1.0, scale), 0.0))
        self._unscaled = Reduced(totals, 1.0, overflowed)

    def step(self, optimizers: Sequence[Optimizer], clip_norm: float | None) -> StepResult:
        prepared = self._prepared(optimizers)
        wanted = _check_step(prepared, clip_norm)
        totals, scale, overflowed = self._unscaled or self._reduce("step", wanted)
        with self._stopwatch.span("update"):
            limits = [clip_norm or each.max_grad_norm for each in prepared]
            norm: Scalar | None = None
            scales = [scale] * len(prepared)
            if self._loss_scale.enabled or any(limits):
                squares = [self._squares(each.gradients()) for each in prepared]
                root = sum(squares[1:], squares[0]) ** 0.5
                overflowed = overflowed | is_not_finite(root)
                norm = where(totals.weight > 0, divide(root, scale), 0.0)
                norms = [norm if clip_norm else divide(own**0.5, scale) for own in squares]
                scales = [_clipped(scale, own, limit) for own, limit in zip(norms, limits, strict=True)]
            skipped = overflowed | (totals.weight == 0)
            for each, own_scale in zip(prepared, scales, strict=True):
                each.update(own_scale, skipped)
            self.drop(" ".join(each.name for each in prepared))
            used_scale = self._loss_scale.value * 1
            self._loss_scale.update(overflowed, applied=skipped ^ True)
        self.latest = StepResult(divide(totals.loss, totals.weight), totals.weight, norm, skipped, used_scale)
        self.skips.count(skipped)
        return self.latest

    def drop(self, stepped: str = "") -> None:
        """Forgets the gradients, weights and losses since the last update."""
        self.strategy.sums.clear(stepped)
        self._ledger.entries, self._unscaled = {}, None
        torch.clear_autocast_cache()  # An autocast block around the whole loop would keep its copies of old weights.

    def _current_batch(self) -> tuple[MicroBatch | None, float]:
        focus = self.focus
        if focus.micro_batch is not None:
            return focus.micro_batch, focus.micro_batch.share.samples
        if focus.step is not None and (focus.plain is None or self._bitwise):
            raise RuntimeError(
                "engine.backward belongs inside `for batch in step`, or its loss would count once for each worker: "
                "add a term such as a regulariser to each micro-batch's loss"
            )
        if focus.step is None:
            self._check_outside_steps()
        return focus.plain, 1.0 if focus.plain is None else focus.plain_unit

    def _check_outside_steps(self) -> None:
        if self.only_in_steps:
            raise RuntimeError(
                f"with {self.only_in_steps}, train inside `for step in engine.steps(loader): for batch in step: ...`"
            )

    def _split(self, factor: Scalar) -> tuple[Scalar, Scalar]:
        """What multiplies the loss before the backward pass, and what multiplies the gradients after it."""
        if isinstance(factor, torch.Tensor) or factor == 0:
            return self._loss_scale.value, factor  # Afterwards, a weight of 0 can still discard a NaN.
        if factor > 1 and self._loss_scale.enabled:
            return self._loss_scale.value, factor  # A count of tokens would overflow fp16.
        return self._loss_scale.value * factor, 1.0

    def _expect_absorption(self, batch: MicroBatch | None, unit: float, weight: Scalar | None) -> None:
        if weight is not None or batch is None:
            raise ValueError(
                "combined_accum must know a step's total weight in advance: take batches from a prepared loader and "
                "call backward without weight=, or drop combined_accum"
            )
        for each in self._absorbing:
            each.refresh()
            each.optimizer.absorb_scale = self._loss_scale.value * batch.share.samples / unit  # type: ignore[attr-defined]

    def _prepared(self, optimizers: Sequence[Optimizer]) -> list[Prepared]:
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer) or optimizer not in self.optimizers:
                raise ValueError(
                    f"this {type(optimizer).__name__} is not a prepared optimizer: pass it to engine.prepare_optimizer"
                )
            self.optimizers[optimizer].refresh()
        return [self.optimizers[optimizer] for optimizer in optimizers]

    def _reduce(self, method: str, wanted: int) -> Reduced:
        focus, strategy = self.focus, self.strategy
        if focus.micro_batch is not None:
            raise RuntimeError(f"engine.{method} belongs after `for batch in step`, not inside it: unindent it")
        if focus.step is None:
            self._check_outside_steps()
        share = focus.step or (focus.plain and focus.plain.share)
        slots = list(share.counts) if share and self._bitwise else [1] * strategy.peers.world_size
        with self._stopwatch.span("communication"):
            flags, bits = strategy.sums.flags()
            totals, flags = self._ledger.settle(slots, share.fingerprint if share else 0, flags, bits)
            if totals is None and strategy.peers is not strategy.workers and focus.step and not focus.step.sizes:
                totals = Totals(0.0, 0.0, 0.0)  # A worker that trains its own copy, and has no samples this time.
            if totals is None:
                self.drop()
                raise RuntimeError(f"engine.{method} has no gradients to work on: call engine.backward(loss) before it")
            strategy.sums.reduce(flags, wanted)
            strategy.buffers.merge(plain=focus.step is None)
        if self._absorbing and share and strategy.peers.world_size == len(share.counts):
            _check_absorbed(totals, share.samples)
        return Reduced(totals, self._loss_scale.value * totals.units)

    def _squares(self, gradients: list[torch.Tensor]) -> Scalar:
        return self._ledger.number(self.strategy.total(sum_of_squares(gradients)))


def _check_step(prepared: list[Prepared], clip_norm: float | None) -> int:
    """The parameters to update, as a mask."""
    if not prepared:
        raise ValueError("engine.step needs the optimizers to step: call engine.step(optimizer)")
    if clip_norm is not None and not clip_norm > 0:
        raise ValueError(
            f"clip_norm={clip_norm!r} must be positive: leave it out not to clip, or use math.inf to measure"
        )
    wanted = 0
    for each in prepared:
        if clip_norm is not None and each.max_grad_norm is not None:
            raise ValueError(f"clip_norm and optimizer {each.name!r}'s max_grad_norm would both clip: give only one")
        if clip_norm is not None and each.absorbs_gradients:
            raise ValueError("combined_accum keeps no gradient, which clip_norm needs: drop one of the two")
        if wanted & each.mask:
            raise ValueError("two optimizers in one engine.step hold the same parameter: give each parameter to one")
        wanted |= each.mask
    return wanted


def _check_absorbed(totals: Totals, samples: int) -> None:
    if totals.weight != samples:
        raise RuntimeError(
            f"combined_accum has taken in gradients of weight {totals.weight:g} as if they were this batch's {samples} "
            "samples: call backward on every micro-batch and step once for each batch, or drop combined_accum"
        )


def _clipped(scale: Scalar, norm: Scalar, limit: float | None) -> Scalar:
    """`scale`, raised so that it also clips as `torch.nn.utils.clip_grad_norm_` does."""
    if limit is None or limit == math.inf:
        return scale
    excess = (norm + 1e-6) / limit
    return where(excess > 1, scale * excess, scale)
