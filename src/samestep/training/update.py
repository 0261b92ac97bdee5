"""From reduced gradients to one update: unscale, clip, and skip or step.

The summed gradients are Σ (weight/unit)·loss scale·gradient, where the unit is the global batch's size. Dividing by
what is left of that, and clipping, make one number that the optimizer's kernel applies in its one pass.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from samestep.kernels.norm import total_squares
from samestep.parallel.gradients import Gradients, Parts
from samestep.parallel.sharding import Sharding
from samestep.parallel.sums import mask_of
from samestep.precision import LossScale
from samestep.scalars import Flag, Scalar, divide, is_not_finite, logical_not, where
from samestep.tensors import multiply
from samestep.training.ledger import Totals
from samestep.training.optimizers import Prepared
from samestep.training.result import StepResult

Stream = Callable[[Callable[[Parts], None], bool], None]
"""Runs a backward pass, and gives a function each bucket of reduced gradients. The flag: whether it will run again."""


class Reduced(NamedTuple):
    """Gradients that are summed over the workers, and `scale` times the mean."""

    totals: Totals
    scale: Scalar
    overflowed: Flag = False
    present: int | None = None  # a mask of the parameters that have one; `None` once `.grad` is the script's to edit


class Decision(NamedTuple):
    scales: list[Scalar]  # for each optimizer, what its gradients are divided by
    norm: Scalar | None
    overflowed: Flag
    skipped: Flag


class Updater:
    """The arithmetic of an update, and the calls of the optimizers. It keeps nothing from one call to the next."""

    def __init__(
        self, sharding: Sharding, gradients: Gradients, loss_scale: LossScale, number: Callable[[Scalar], Scalar]
    ) -> None:
        """`number` brings a value to where the step's numbers are kept."""
        self._sharding, self._gradients, self._loss_scale, self._number = sharding, gradients, loss_scale, number

    def unscale(self, reduced: Reduced, prepared: Sequence[Prepared]) -> Reduced:
        """Makes `.grad` the whole mean gradient, in every prepared model."""
        everything = range(len(self._sharding.parameters))
        overflowed: Flag = False
        if self._loss_scale.enabled:  # Checked now, since the user's edits (a clamp) may hide an overflow.
            own = self._gradients.squares(self._gradients.parts(everything), _backend(prepared))
            overflowed = is_not_finite(self._number(total_squares(self._gradients.sum_squares([own])[0])))
        self._gradients.make_whole(everything)
        wholes = [parameter.grad for parameter in self._sharding.parameters if parameter.grad is not None]
        multiply(wholes, where(reduced.totals.weight > 0, divide(1.0, reduced.scale), 0.0))
        return Reduced(reduced.totals, 1.0, overflowed)

    def moving(self, prepared: Sequence[Prepared], reduced: Reduced) -> int:
        """The parameters that these optimizers are about to update, as a mask that is alike on all workers."""
        moving, present, parameters = 0, reduced.present, self._sharding.parameters
        if present is None:
            present = mask_of(index for index, parameter in enumerate(parameters) if parameter.grad is not None)
        for each in prepared:
            absorbed = each.indices if each.driven.absorbs_gradients else ()
            moving |= (each.mask & present) | mask_of(index for index in absorbed if parameters[index].requires_grad)
        return moving

    def step(self, prepared: Sequence[Prepared], clip_norm: float | None, reduced: Reduced) -> StepResult:
        """Updates from gradients that are all there."""
        gradients, parameters, backend = self._gradients, self._sharding.parameters, _backend(prepared)

        def measure() -> list[Tensor]:
            return [gradients.squares(gradients.parts(each.indices), backend) for each in prepared]

        decision = self._decide(prepared, clip_norm, reduced, measure)
        for each, scale in zip(prepared, decision.scales, strict=True):
            if not self._sharding.rows:
                each.step({}, scale, decision.skipped)
                continue
            if each.driven.needs_grad_attribute:
                gradients.make_whole(each.indices)
            parts = gradients.parts(each.indices)
            apart = {parameters[index]: part for index, part in parts.items() if parameters[index].grad is None}
            each.step(apart, scale, decision.skipped)
            gradients.publish(parts)
        return self._conclude(reduced, decision)

    def step_in_backward(
        self, prepared: Sequence[Prepared], clip_norm: float | None, reduced: Reduced, stream: Stream
    ) -> StepResult:
        """Updates each bucket as the backward pass finishes it. A norm takes a backward pass of its own before."""
        gradients, parameters, backend = self._gradients, self._sharding.parameters, _backend(prepared)

        def own(each: Prepared, parts: Parts) -> Parts:
            return {index: part for index, part in parts.items() if each.mask >> index & 1}

        def measure() -> list[Tensor]:
            sums = [gradients.squares({}, backend) for _ in prepared]

            def add(parts: Parts) -> None:
                for number, each in enumerate(prepared):
                    sums[number] = sums[number] + gradients.squares(own(each, parts), backend)

            stream(add, True)
            return sums

        decision = self._decide(prepared, clip_norm, reduced, measure)

        def update(parts: Parts) -> None:
            for each, scale in zip(prepared, decision.scales, strict=True):
                if mine := own(each, parts):
                    each.driven.update({parameters[i]: part for i, part in mine.items()}, scale, decision.skipped)
            gradients.publish(parts)

        def run() -> None:
            gradients.hide()
            stream(update, False)

        gradients.show()  # For the optimizers' hooks.
        work = run
        for each in prepared:
            work = partial(_inside_step, each, work)
        work()
        return self._conclude(reduced, decision)

    def _decide(
        self,
        prepared: Sequence[Prepared],
        clip_norm: float | None,
        reduced: Reduced,
        measure: Callable[[], list[Tensor]],
    ) -> Decision:
        totals, scale, overflowed, _ = reduced
        limits = [clip_norm or each.driven.max_grad_norm for each in prepared]
        factors = [self._number(each.driven.factor) for each in prepared]
        norm: Scalar | None = None
        scales = [scale] * len(prepared)
        if self._loss_scale.enabled or any(limits):
            parts = self._gradients.sum_squares(measure())
            everything = self._number(total_squares(parts.sum(0)))
            overflowed = overflowed | is_not_finite(everything)
            norm = where(totals.weight > 0, divide(everything**0.5, scale), 0.0)
            squares = [self._number(total_squares(part)) for part in parts] if len(parts) > 1 else [everything]
            # What is clipped is the gradient that the optimizer will see, after `multiply_grads`.
            squares = [own * factor**2 for own, factor in zip(squares, factors, strict=True)]
            if clip_norm:
                squares = [sum(squares[1:], squares[0])] * len(prepared)
            norms = [divide(own**0.5, scale) for own in squares]
            scales = [_clipped(scale, own, limit) for own, limit in zip(norms, limits, strict=True)]
        skipped = overflowed | (totals.weight == 0)
        for factor in factors:
            skipped = skipped | is_not_finite(factor)
        return Decision(scales, norm, overflowed, skipped)

    def _conclude(self, reduced: Reduced, decision: Decision) -> StepResult:
        totals, used_scale = reduced.totals, self._loss_scale.value * 1
        self._loss_scale.update(decision.overflowed, applied=logical_not(decision.skipped))
        return StepResult(totals.loss, totals.weight, decision.norm, decision.skipped, used_scale)


def check_step(prepared: Sequence[Prepared], clip_norm: float | None) -> int:
    """Refuses arguments of `engine.step` that make no sense. Returns the parameters to update, as a mask."""
    if not prepared:
        raise ValueError("engine.step needs the optimizers to step: call engine.step(optimizer)")
    if clip_norm is not None and not clip_norm > 0:
        raise ValueError(
            f"clip_norm={clip_norm!r} must be positive: leave it out not to clip, or use math.inf to measure"
        )
    wanted = 0
    for each in prepared:
        if clip_norm is not None and each.driven.max_grad_norm is not None:
            raise ValueError(f"clip_norm and optimizer {each.name!r}'s max_grad_norm would both clip: give only one")
        if clip_norm is not None and each.driven.absorbs_gradients:
            raise ValueError("combined_accum keeps no gradient, which clip_norm needs: drop one of the two")
        if wanted & each.mask:
            raise ValueError("two optimizers in one engine.step hold the same parameter: give each parameter to one")
        wanted |= each.mask
    return wanted


def _inside_step(prepared: Prepared, work: Callable[[], None]) -> None:
    with prepared.stepping():
        prepared.driven.around(work)


def _backend(prepared: Sequence[Prepared]) -> str | None:
    groups = (group for each in prepared for group in each.driven.optimizer.param_groups)
    return "reference" if any(group.get("backend") == "reference" for group in groups) else None


def _clipped(scale: Scalar, norm: Scalar, limit: float | None) -> Scalar:
    """`scale`, raised so that it also clips as `torch.nn.utils.clip_grad_norm_` does."""
    if limit is None or limit == math.inf:
        return scale
    excess = (norm + 1e-6) / limit
    return where(excess > 1, scale * excess, scale)
