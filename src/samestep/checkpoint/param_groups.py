"""Param groups that a run has gained or lost since its start, and who added them: a loop, or the script between two.

A resume adds both sorts. But it runs the script's own lines again, and torch refuses a second group of the same
parameters. So the script's groups are held out of the optimizer whenever a resumed run is outside a loop, until it has
taken a step.
"""

import copy
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from samestep.checkpoint.layout import parameter_names

if TYPE_CHECKING:
    from samestep.checkpoint.run import Run

# The sorted names of the parameters in each group.
Grouping = list[list[str]]
# A param group, and the state of its parameters.
_Held = tuple[dict[str, Any], dict[Tensor, Any]]


class ParamGroups:
    """The history of each prepared optimizer's groups, by the optimizer's name."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._in_loop = self._trained_plainly = False
        self._start: dict[str, Grouping] = {}
        self._count: dict[str, int] = {}
        """How many groups there were when the script last took over from a loop or a load."""
        self._first_of_script: dict[str, int] = {}
        self._held: dict[str, list[_Held]] = {}
        self._lent: dict[str, int] = {}
        """Where the groups start that are in the optimizer only for this loop, unless it takes a step."""
        self._lent_at_step = 0

    def seen_in(self, run: "Run") -> "ParamGroups":
        other = copy.copy(self)
        other._run = run
        return other

    def enter_loop(self, *, is_plain: bool) -> None:
        """Training starts. A plain loop is one without `engine.steps`, whose end is not seen."""
        self._look()
        self._trained_plainly |= is_plain
        self._in_loop, self._lent_at_step = True, self._run.steps_done
        held, self._held = self._held, {}
        for name, groups in held.items():
            optimizer = self._run.optimizers[name]
            self._lent[name] = len(optimizer.param_groups)
            for group, state in groups:
                _put_back(optimizer, group, state)
            self._run.adopt(optimizer)

    def leave_loop(self) -> None:
        lent, self._lent = self._lent, {}
        for name, first in lent.items() if self._run.steps_done == self._lent_at_step else ():
            self._hold(name, first)
        self._in_loop = False
        self._count = {name: len(optimizer.param_groups) for name, optimizer in self._run.optimizers.items()}

    def state_dict(self) -> dict[str, Any]:
        self._look()
        return {
            name: {"start": start, "first_of_script": self._first_of_script.get(name)}
            for name, start in self._start.items()
            if start != self._grouping(name)
        }

    def may_become(self, name: str, stored: Grouping, state: dict[str, Any]) -> bool:
        """Whether the optimizer's groups differ from the `stored` ones only by what one of the runs did in training."""
        self._look()
        count = len(self._grouping(name))
        if len(stored) < count and (self._trained_plainly or len(stored) <= self._first_of_script.get(name, -1)):
            return False  # The script would not add its group again.
        return self._start[name] == (state[name]["start"] if name in state else stored)

    def loaded(self, name: str, groups_before: int, state: dict[str, Any]) -> None:
        """The optimizer has been given its stored groups, and had `groups_before` until then."""
        self._held.pop(name, None)
        if (first := state.get(name, {}).get("first_of_script")) is not None and first >= len(self._start[name]):
            self._first_of_script[name] = first
            if not self._in_loop:
                self._hold(name, max(first, groups_before))
        self._count[name] = len(self._run.optimizers[name].param_groups)

    def _grouping(self, name: str) -> Grouping:
        optimizer = self._run.optimizers[name]
        names = parameter_names(self._run, optimizer)
        return [sorted(names[parameter] for parameter in group["params"]) for group in optimizer.param_groups]

    def _look(self) -> None:
        """Take note of optimizers that are new, and of groups that the script has added."""
        for name, optimizer in self._run.optimizers.items():
            count = len(optimizer.param_groups)
            if name not in self._start:
                self._start[name], self._count[name] = self._grouping(name), count
            if not self._in_loop and count > self._count.get(name, count):
                self._first_of_script.setdefault(name, self._count[name])

    def _hold(self, name: str, first: int) -> None:
        optimizer = self._run.optimizers[name]
        if not (groups := optimizer.param_groups[first:]):
            return
        states = [{p: optimizer.state.pop(p) for p in group["params"] if p in optimizer.state} for group in groups]
        self._held[name] = list(zip(groups, states, strict=True))
        del optimizer.param_groups[first:]
        self._run.adopt(optimizer)


def _put_back(optimizer: Optimizer, group: dict[str, Any], state: dict[Tensor, Any]) -> None:
    """Add a group that was held out, or give its options to the one that the script has added for its parameters."""
    live = next((each for each in optimizer.param_groups if set(each["params"]) == set(group["params"])), None)
    if live is None:
        optimizer.add_param_group(dict(group))
        live = optimizer.param_groups[-1]
    live.update(group)
    optimizer.state.update(state)
