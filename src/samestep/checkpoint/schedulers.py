"""The schedulers of prepared optimizers. The engine never prepares them, yet a resume is wrong without them."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from samestep.checkpoint.overrides import summary
from samestep.checkpoint.run import Run, state_of
from samestep.reporting import listing


def with_schedulers(run: Run, extra: Mapping[str, Any]) -> dict[str, Any]:
    """`extra`, and the schedulers that `engine.checkpoint` was given, unless `extra` has their names or them."""
    along = {
        name: item
        for name, item in run.extra.items()
        if any(getattr(item, "optimizer", None) is optimizer for optimizer in run.optimizers.values())
        and hasattr(item, "step")
        and not any(item is given for given in extra.values())
    }
    return along | dict(extra)


def left_out(run: Run, extra: Mapping[str, Any]) -> list[LRScheduler]:
    """The schedulers of prepared optimizers whose state is nowhere in `extra`."""

    def search() -> list[LRScheduler]:
        found = _alive(run, apart_from=list(extra.values()))
        states = [state_of(item) for item in extra.values() if found and not isinstance(item, nn.Module)]
        saved = [summary([state]) for state in _dicts_in(states) if "last_epoch" in state]
        return [each for each in found if summary([each.state_dict()]) not in saved]

    if not search():
        return []
    gc.collect()  # It may be one that the script has dropped.
    return search()


def warning_for(schedulers: list[LRScheduler], call: str) -> str:
    """What to tell of schedulers that were `left_out`."""
    return (
        f"a prepared optimizer's scheduler ({listing(type(each).__name__ for each in schedulers)}) is in no extra, so "
        f"its schedule is not restored with the optimizer: build it before {call}, and pass "
        "extra={'scheduler': scheduler}"
    )


def _alive(run: Run, apart_from: list[Any]) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, but the garbage collector knows what refers to it."""
    optimizers = list(run.optimizers.values())
    known = {id(each) for item in apart_from for each in (item, getattr(item, "__dict__", None))}
    holders = [holder for holder in gc.get_referrers(*optimizers) if id(holder) not in known] if optimizers else []
    # An object refers to its attributes either itself or through its `__dict__`.
    if dicts := [holder for holder in holders if type(holder) is dict and "last_epoch" in holder]:
        holders += gc.get_referrers(*dicts)
    schedulers = {id(each): each for each in holders if issubclass(type(each), LRScheduler)}
    return [each for each in schedulers.values() if hasattr(each, "last_epoch") and each.optimizer in optimizers]


def _dicts_in(value: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _dicts_in(item)
