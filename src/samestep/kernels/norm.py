"""The sum of squares of many tensors, in one pass and in a fixed order."""

import threading
from collections import deque
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from samestep.kernels import rules
from samestep.kernels.formats import natural
from samestep.kernels.kernel import Kernel
from samestep.kernels.plan import Job, Plan
from samestep.kernels.survey import survey


class _Recent(threading.local):
    def __init__(self) -> None:
        self.plans: deque[tuple[str | None, Plan]] = deque(maxlen=16)


_recent = _Recent()


@cache
def _kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(rules.squares, (("source", natural(dtype)),))


def _real_values(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _known_plan(tensors: list[Tensor], backend: str | None) -> Plan | None:
    found = survey(tensors)
    return next((plan for name, plan in _recent.plans if name == backend and plan.follow(found)), None)


def sum_of_squares(tensors: Sequence[Tensor], backend: str | None = None) -> Tensor:
    """The sum of all squared magnitudes, as a 0-d float64 on the first tensor's device.

    It depends neither on the number of threads nor on addresses, and is finite if every element is finite float32.
    """
    tensors = list(tensors)
    if not tensors:
        return torch.zeros((), dtype=torch.float64)
    if (plan := _known_plan(tensors, backend)) is None:
        tensors = list(map(_real_values, tensors))
        if (plan := _known_plan(tensors, backend)) is None:
            plan = Plan([Job(_kernel(tensor.dtype), [slot]) for slot, tensor in enumerate(tensors)], tensors, backend)
            _recent.plans.appendleft((backend, plan))
    sums = plan.run(tensors, {})
    # torch would share a longer sum out over its threads.
    return (sums.sum() if len(tensors) <= 1 << 14 else sums.cumsum(0)[-1, 0]).detach()
