"""Tells at a save, while the user can still act, what would go wrong at the resume."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from samestep.checkpoint.capture import Snapshot
from samestep.checkpoint.changes import lost_changes, stored_changes
from samestep.checkpoint.frozen import record_in
from samestep.checkpoint.per_worker import PerWorker
from samestep.checkpoint.rehearsal import rehearse, twin_of
from samestep.checkpoint.run import Run
from samestep.checkpoint.settings import keys_in
from samestep.checkpoint.tree import tensor_name
from samestep.reporting import listing, warn

# By a model's name, the shape of each tensor in its `state_dict`, and None for its other entries.
Shapes = dict[str, dict[str, list[int] | None]]


def shapes_in(snapshot: Snapshot) -> Shapes:
    """What a load compares with the script's models."""
    shapes: Shapes = {}
    for model, state in (snapshot.shared["models"] | snapshot.own["models"]).items():
        names = {key: None if key.endswith("_extra_state") else tensor_name(data) for key, data in state.items()}
        shapes[model] = {key: None if name is None else snapshot.slices[name].shape for key, name in names.items()}
        shapes[model] |= {key: record[1] for key, data in state.items() if (record := record_in(data))}
    return shapes


def _objects(run: Run, extra: Mapping[str, Any]) -> dict[str, Any]:
    models = {f"model {name!r}": model for name, model in run.saved_models.items()}
    return models | {
        f"extra[{name!r}]": each.obj if isinstance(each, PerWorker) else each for name, each in extra.items()
    }


def note_start(run: Run, *, has_resumed: bool) -> None:
    """A resume loads into models as the script builds them, which training may alter, so keep twins of those."""
    if has_resumed:  # That was the proof.
        run.rehearsed.update(_objects(run, run.extra))
    else:
        untried = (item for what, item in _objects(run, {}).items() if what not in run.rehearsed)
        run.twins = {model: twin_of(model) for model in untried}


def foresee(run: Run, extra: Mapping[str, Any], snapshot: Snapshot, at_start: Shapes | None = None) -> None:
    """Warn, once, of each reason why this snapshot would not come back whole in the script that started the run."""
    # On all workers, in case a user's methods exchange something.
    problems = [
        rehearse(what, item, run.twins.pop(item, None) if isinstance(item, nn.Module) else None)
        for what, item in _objects(run, extra).items()
        if what not in run.rehearsed
    ]
    run.rehearsed.update(_objects(run, extra))
    problems.append(lost_changes(snapshot.changes))
    if at_start is not None:
        problems += [_misfit(name, at_start[name], now, snapshot.changes) for name, now in shapes_in(snapshot).items()]
    for problem in problems:
        if problem is not None and problem not in run.foreseen and run.workers.is_main:
            run.foreseen.add(problem)
            warn(problem)


def _misfit(model: str, start: dict[str, Any], now: dict[str, Any], changes: dict[str, Any]) -> str | None:
    remade = keys_in(model, (setting for setting in stored_changes(changes) if setting.kind == "buffer shape"))
    keys = [key for key in start | now if start.get(key, "absent") != now.get(key, "absent") and key not in remade]
    if not keys:
        return None
    return (
        f"this checkpoint would not load into model {model!r} as the script builds it: the loop has added, removed or "
        f"reshaped {listing(keys)} in its state_dict. Build the model in that form before engine.prepare_model"
    )
