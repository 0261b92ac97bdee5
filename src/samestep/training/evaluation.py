"""Means over a whole data set, which do not depend on how workers shared it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.data.loader import Loader
from samestep.workers import Workers
from samestep.workers.metrics import check_same_data

Measure = Callable[[Any], Mapping[str, Any]]


@dataclass
class Measurements:
    """One worker's. They are added up only once all workers' are together, so that no order of addition shows."""

    terms: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    """For each name, every micro-batch's mean and weight."""
    fingerprints: list[int] = field(default_factory=list)
    """Of each global batch."""
    error: Exception | None = None

    def add(self, result: Any, samples: int) -> None:
        """Keeps an error for later, since other workers may need this one to go on with them."""
        try:
            if not isinstance(result, Mapping):
                raise TypeError(
                    f"measure returned a {type(result).__name__}: return a dict of means, as in {{'loss': loss}}, or "
                    "of (mean, weight) pairs"
                )
            for name, value in result.items():
                self.terms.setdefault(name, []).append(_mean_and_weight(name, value, samples))
        except (TypeError, ValueError) as error:
            self.error = self.error or error


def evaluate(
    loader: Loader, measure: Measure, models: Iterable[nn.Module], workers: Workers, in_lockstep: bool
) -> dict[str, float]:
    """`in_lockstep`: whether the strategy needs all workers to run equally many forward passes."""
    if not callable(measure):
        raise TypeError(f"measure={measure!r} must be a function that takes a batch and returns a dict of means")
    own = Measurements()
    with _in_eval_mode(models), torch.no_grad(), closing(loader.evaluation(in_lockstep, own.fingerprints)) as batches:
        for record, batch in batches:
            result = measure(batch)
            if not record.is_filler:
                own.add(result, record.size)
            if own.error and workers.world_size == 1:
                break
    everyone = workers.exchange("engine.evaluate", own)
    terms: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for each in everyone:
        if each.error:
            raise each.error
        for name, pairs in each.terms.items():
            terms[name] += pairs
    for fingerprints in dict.fromkeys(zip_longest(*(each.fingerprints for each in everyone), fillvalue=0)):
        check_same_data(list(fingerprints))
    return {name: _weighted_mean(pairs) for name, pairs in terms.items()}


@contextmanager
def _in_eval_mode(models: Iterable[nn.Module]) -> Iterator[None]:
    models = list(models)
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for module, mode in modes.items():
            if module.training != mode:
                module.train(mode)  # A module's own `train` may undo what its `eval` did.
        for module, mode in modes.items():
            module.training = mode  # A module with two parents has followed the second.
        torch.clear_autocast_cache()  # In an autocast block, training would reuse copies that have no gradient.


def _mean_and_weight(name: str, value: Any, samples: int) -> tuple[float, float]:
    mean, weight = value if isinstance(value, tuple) and len(value) == 2 else (value, samples)
    mean, weight = _number(mean, f"{name!r}"), _number(weight, f"the weight of {name!r}")
    if not 0 <= weight < math.inf:
        raise ValueError(f"measure gave {name!r} the weight {weight}: it must be a number of items, 0 or more")
    return mean, weight


def _number(value: Any, what: str) -> float:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if math.prod(value.shape) == 1:
            return float(value.item())
        given = f"shape {tuple(value.shape)}"
    elif isinstance(value, Real):
        return float(value)
    else:
        given = f"a {type(value).__name__}"
    raise TypeError(
        f"measure returned {given} for {what}, which must be one number: return its mean over the batch, or a "
        "(mean, weight) tuple. For a value of each sample, use engine.gather in a plain loop"
    )


def _weighted_mean(pairs: list[tuple[float, float]]) -> float:
    products = [mean * weight for mean, weight in pairs if weight > 0]
    if not products:
        return math.nan
    total = math.fsum(products) if all(map(math.isfinite, products)) else sum(products)
    return total / math.fsum(weight for _, weight in pairs)
