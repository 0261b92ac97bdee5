"""The update formulas, each written once for every format and back end.

A rule takes the numbers `h` (hyperparameters, with switches as 0 or 1, and `h.step`, counted from 1) and the elements
`x`, and returns the elements that change. It branches only on which state exists, so no number is compiled in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from samestep.kernels.ops import Ops, Value, at_least, at_most

Values = dict[str, Value]
Formula = Callable[[Ops, Any, Values], Values]


@dataclass(frozen=True, eq=False)
class Rule:
    """A formula, and what a back end does around it."""

    formula: Formula
    advances: bool = True
    """Whether it counts as a step."""
    stateless: bool = False
    """It has no step count and is never skipped."""
    sums: tuple[str, ...] = ()
    """Results that are not stored: their squares are summed over each tensor."""
    takes: tuple[str, ...] = ()
    """Numbers of `h` that differ from tensor to tensor: the `sums` of an earlier rule."""


def rule(**properties: Any) -> Callable[[Formula], Rule]:
    return lambda formula: Rule(formula, **properties)


def _scaled_gradient(h: Any, x: Values) -> Value:
    """The unscaled and clipped gradient."""
    return x["grad"] * (h.factor / h.scale * (1 - 2 * h.maximize))


def _gradient(ops: Ops, h: Any, x: Values) -> Value:
    """The same with L2 decay."""
    g = _scaled_gradient(h, x)
    # Without the test, no decay would still turn an infinite weight into NaN.
    return ops.where(h.l2 != 0, g + h.l2 * x["weight"], g)


def _moments(h: Any, x: Values, g: Value) -> Values:
    m, v = x["exp_avg"], x["exp_avg_sq"]
    return {"exp_avg": m + (1 - h.beta1) * (g - m), "exp_avg_sq": h.beta2 * v + (1 - h.beta2) * g * g}


def _adam_direction(ops: Ops, h: Any, m: Value, v: Value, length: Value) -> Value:
    """length · m̂ / (√v̂ + ε), with both bias corrections moved out of the loop over elements."""
    correction1 = 1 - h.bias_correction * h.beta1**h.step
    correction2 = ops.sqrt(1 - h.bias_correction * h.beta2**h.step)
    return m / (ops.sqrt(v) + h.eps * correction2) * (length * correction2 / correction1)


def _adam(ops: Ops, h: Any, x: Values, g: Value) -> Values:
    new = _moments(h, x, g)
    v = new["exp_avg_sq"]
    if "max_exp_avg_sq" in x:
        v = new["max_exp_avg_sq"] = at_least(ops, v, x["max_exp_avg_sq"])
    return new | {"weight": x["weight"] * (1 - h.lr * h.decay) - _adam_direction(ops, h, new["exp_avg"], v, h.lr)}


@rule()
def adam(ops: Ops, h: Any, x: Values) -> Values:
    return _adam(ops, h, x, _gradient(ops, h, x))


@rule()
def adamw(ops: Ops, h: Any, x: Values) -> Values:
    """`adam` where there is no L2 decay, which saves three operations for each element."""
    return _adam(ops, h, x, _scaled_gradient(h, x))


def _lamb_update(ops: Ops, h: Any, x: Values) -> Value:
    return _adam_direction(ops, h, x["exp_avg"], x["exp_avg_sq"], 1) + h.decay * x["weight"]


@rule(sums=("weight_squares", "update_squares"))
def lamb_moments(ops: Ops, h: Any, x: Values) -> Values:
    new = _moments(h, x, _scaled_gradient(h, x))
    return new | {"weight_squares": x["weight"], "update_squares": _lamb_update(ops, h, x | new)}


@rule(advances=False, takes=lamb_moments.sums)
def lamb_weights(ops: Ops, h: Any, x: Values) -> Values:
    weight_norm, update_norm = ops.sqrt(h.weight_squares), ops.sqrt(h.update_squares)
    ratio = at_most(ops, weight_norm, h.max_weight_norm) / update_norm
    trust = ops.where((weight_norm > 0) & (update_norm > 0), ratio, 1.0)
    return {"weight": x["weight"] - h.lr * trust * _lamb_update(ops, h, x)}


@rule()
def rmsprop(ops: Ops, h: Any, x: Values) -> Values:
    g = _gradient(ops, h, x)
    new = {}
    if "grad_avg" in x:
        deviation = g - x["grad_avg"]
        new["grad_avg"] = x["grad_avg"] + (1 - h.alpha) * deviation
    if "variance" in x:
        v = new["variance"] = h.alpha * (x["variance"] + (1 - h.alpha) * deviation * deviation)
    else:
        v = new["square_avg"] = h.alpha * x["square_avg"] + (1 - h.alpha) * g * g
        if "grad_avg" in x:
            v = v - new["grad_avg"] * new["grad_avg"]
    update = g / (ops.sqrt(v + h.eps * h.tf_variant) + h.eps * (1 - h.tf_variant))
    if "momentum_buffer" not in x:
        return new | {"weight": x["weight"] - h.lr * update}
    lr_inside, lr_outside = ops.where(h.tf_variant != 0, h.lr, 1.0), ops.where(h.tf_variant != 0, 1.0, h.lr)
    buffer = h.momentum * x["momentum_buffer"] + lr_inside * update
    return new | {"momentum_buffer": buffer, "weight": x["weight"] - lr_outside * buffer}


def _undamped(ops: Ops, h: Any, step: Value) -> Value:
    """The share of a gradient that enters the stored velocity. As in torch, the first enters whole."""
    return ops.where(step > 1, 1 - h.dampening, 1.0) * h.velocity_scale


@rule()
def sgd(ops: Ops, h: Any, x: Values) -> Values:
    g = _gradient(ops, h, x)
    if "momentum_buffer" not in x:
        return {"weight": x["weight"] - h.lr * g}
    stored = h.momentum * x["momentum_buffer"] + _undamped(ops, h, h.step) * g
    velocity = stored * (1 / h.velocity_scale)
    update = ops.where(h.nesterov != 0, g + h.momentum * velocity, velocity)
    return {"momentum_buffer": stored, "weight": x["weight"] - h.lr * update}


@rule(advances=False)
def sgd_absorb(ops: Ops, h: Any, x: Values) -> Values:
    """The first half of `sgd`, for one of a step's gradients."""
    share = _undamped(ops, h, h.step + 1) * h.factor / h.scale * (1 - 2 * h.maximize)
    return {"momentum_buffer": h.momentum * x["momentum_buffer"] + share * x["grad"]}


@rule()
def sgd_absorbed(ops: Ops, h: Any, x: Values) -> Values:
    """The second half of `sgd`, once the velocity holds the gradients."""
    stored = x["momentum_buffer"]
    stored = ops.where(h.l2 != 0, stored + _undamped(ops, h, h.step) * h.l2 * x["weight"], stored)
    return {"momentum_buffer": stored, "weight": x["weight"] - h.lr / h.velocity_scale * stored}


@rule(advances=False, stateless=True)
def convert(ops: Ops, h: Any, x: Values) -> Values:
    return {"target": x["source"] * h.factor}
