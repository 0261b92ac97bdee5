"""Runs a rule on an optimizer's parameters, at a cost in Python of a microsecond or two for each."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from samestep.kernels.formats import Format, natural
from samestep.kernels.kernel import Kernel, Numbers
from samestep.kernels.plan import Job, Plan
from samestep.kernels.rules import Rule
from samestep.kernels.survey import survey
from samestep.optim import shards
from samestep.optim.state import State, Storage, real


@cache
def _kernel(rule: Rule, operands: tuple[tuple[str, Format], ...]) -> Kernel:
    return Kernel(rule, operands)


class Runner:
    """A plan for some parameters, and the means to tell whether it still fits them and their state.

    The plan's list of tensors is the weights, the gradients if the rule has any, then every tensor of each state.
    """

    def __init__(
        self,
        rule: Rule,
        states: tuple[State, ...],
        storages: Sequence[Storage],
        grads: Sequence[Tensor] | None,
        rows: Mapping[Tensor, range],
    ) -> None:
        params, values = [storage.param for storage in storages], [storage.values for storage in storages]
        self._ids, self._keys = list(map(id, params)), _keys(values)
        self._rows = [rows.get(param) for param in params]
        listed = [*params, *(grads or ()), *chain.from_iterable(map(dict.values, values))]
        self._direct = all(map(_is_direct, listed)) and not any(self._rows)
        self._tensors = self._local_tensors(params, grads, values) if not self._direct else listed

        jobs, slot = [], len(params) + len(grads or ())
        for number, storage in enumerate(storages):
            keys = [key for key, value in storage.values.items() if isinstance(value, Tensor)]
            slots = {key: place for place, key in enumerate(keys, slot)} | {"weight": number}
            slot += len(keys)
            operands = [("weight", storage.weight_format), *((state.name, storage.format(state)) for state in states)]
            if grads is not None:
                slots["grad"] = len(params) + number
                operands.append(("grad", natural(grads[number].dtype.to_real())))
            columns = [slots[name + part.suffix] for name, format in operands for part in format.parts]
            jobs.append(Job(_kernel(rule, tuple(operands)), [*columns, slots["step"]], storage.start, storage.seed))
        self._plan = Plan(jobs, self._tensors, storages[0].backend)

    def _local_tensors(
        self, params: Sequence[Tensor], grads: Sequence[Tensor] | None, values: Sequence[dict[str, Any]]
    ) -> list[Tensor]:
        """Real, dense views of what this worker holds."""
        tensors = [shards.owned(param, param, rows) for param, rows in zip(params, self._rows, strict=True)]
        for grad, param, rows in zip(grads or (), params, self._rows, strict=False):
            tensors.append(shards.owned(grad if grad.layout == torch.strided else grad.to_dense(), param, rows))
        tensors += [shards.local(each) for state in values for each in state.values() if isinstance(each, Tensor)]
        return list(map(real, tensors))

    def follow(self, params: Sequence[Tensor], grads: Sequence[Tensor] | None, values: list[dict[str, Any]]) -> bool:
        """Gets ready to run on these, or returns False if they need another runner."""
        if list(map(id, params)) != self._ids or _keys(values) != self._keys:
            return False
        if self._direct:
            tensors = [*params, *(grads or ()), *chain.from_iterable(map(dict.values, values))]
        else:
            tensors = self._local_tensors(params, grads, values)
        if fits := self._plan.follow(*survey(tensors)):
            self._tensors = tensors
        return fits

    def run(self, params: Sequence[Tensor], numbers: Numbers, taken: Tensor | None) -> Tensor:
        tensors, self._tensors = self._tensors, []
        if not self._direct:
            # A DTensor has a version of its own, apart from its shard's.
            torch.autograd.graph.increment_version(list(filter(shards.is_dtensor, params)))
        return self._plan.run(tensors, numbers, taken)


def _keys(values: Sequence[dict[str, Any]]) -> tuple[list[int], list[str]]:
    return list(map(len, values)), list(chain.from_iterable(values))


def _is_direct(value: object) -> bool:
    """Whether a plan can take this as it is."""
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not value.is_complex() and not shards.is_dtensor(value)
