"""A run as it stood at the end of a step, kept so cheaply that it can be done at every step.

What the next step may change before its update is copied: buffers, attributes, param groups, loaders and `extra`. The
weights are not, so a checksum says later whether they are still that step's. A save reads stand-ins for the run's
objects, which it may do from any thread, while the script's own are in the middle of a forward pass.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from samestep.checkpoint import frozen
from samestep.checkpoint.capture import Snapshot, capture
from samestep.checkpoint.in_place import sharing
from samestep.checkpoint.keeper import Keeper
from samestep.checkpoint.model_state import model_state
from samestep.checkpoint.run import Run, plain_dicts, state_of
from samestep.checkpoint.survey import Survey, changeable
from samestep.checkpoint.tree import encode
from samestep.tensors import is_dtensor
from samestep.torch_private import version
from samestep.workers import Workers

# Only an update changes it, and reading it waits for a GPU.
_READ_LATE = "loss_scale"


class Declined(Exception):
    """Says why there is no last save."""


class Still:
    """`keep_extra` comes before the step's closing message, and `keep_run` after it."""

    def __init__(self, run: Run, extra: Mapping[str, Any], earlier: "Still | None" = None) -> None:
        self._run, self._extra, self._keeper = run, extra, Keeper()
        self._surveys: dict[nn.Module, Survey] = dict(earlier._surveys) if earlier else {}
        self._flags: list[tuple[list[Tensor], list[bool]]] = []

    def keep_extra(self) -> int | None:
        """Returns a digest that is equal where `extra` is, or None if making one would wait for a GPU."""
        extra, shared = self._extra, self._run.shared_in_extra
        self._sharing = sharing(plain_dicts(extra) if shared else {}, shared)
        self._kept_extra = self._keeper.pickled(
            {
                name: self._module(item, is_saved=True, with_state=True)
                if isinstance(item, nn.Module)
                else state_of(item)
                for name, item in extra.items()
            }
        )
        return self._keeper.digest(self._kept_extra)

    def keep_run(self) -> None:
        run = self._run
        self._updates = run.updates_begun()
        states = {name: dict(optimizer.state_dict()) for name, optimizer in run.optimizers.items()}
        self._optimizers = {
            name: (
                vars(optimizer).copy(),
                [{"params": list(group["params"])} for group in optimizer.param_groups],
                {key: each.copy() if type(each) is dict else each for key, each in states[name].pop("state").items()},
            )
            for name, optimizer in run.optimizers.items()
        }
        self._versions = self._versions_of_state()
        self._kept_run = self._keeper.pickled(
            {
                "models": {name: self._module(each, name not in run.unsaved) for name, each in run.models.items()},
                "optimizers": {name: (changeable(each), states[name]) for name, each in run.optimizers.items()},
                "parts": {name: part.state_dict() for name, part in run.parts.items() if name != _READ_LATE},
            }
        )

    def check(self) -> None:
        """Raise unless what was not copied is as it was."""
        if self._run.updates_begun() != self._updates:
            raise Declined("the next step's update has begun, and that step was not finished")
        if self._versions_of_state() != self._versions:
            raise Declined("the script has changed the optimizer's state since")
        if any([each.requires_grad for each in parameters] != flags for parameters, flags in self._flags):
            raise Declined("the script has frozen or unfrozen a parameter since")
        if self._keeper.has_changed():
            raise Declined("the script has changed a weight or another large tensor since")

    def snapshot(self, workers: Workers) -> tuple[Run, Snapshot]:
        """What this one of `workers`, who hold one copy of the state between them, would save."""
        run, kept, states = self._run, self._keeper.unpickled(self._kept_run), self._keeper.unpickled(self._kept_extra)
        models = {name: self._twin(model, *kept["models"][name]) for name, model in run.models.items()}
        originals = {twin: run.models[name] for name, twin in models.items()}
        then = replace(
            run,
            workers=workers,
            models=models,
            optimizers={name: self._optimizer(name, *kept["optimizers"][name]) for name in run.optimizers},
            parts=run.parts | {name: _Kept(state) for name, state in kept["parts"].items()},
            export_layout=lambda twin: run.export_layout(originals[twin]),
            frozen={},
        )
        then.changes = run.changes.seen_in(then)
        for name, at_start in run.base_weights.items():  # A shard's checksum needs the other workers, so it is stored.
            weights = frozen.candidates(models[name], model_state(models[name]))
            whole = {key: tensor for key, tensor in weights.items() if not is_dtensor(tensor)}
            then.frozen[name] = frozen.unchanged(workers.alone(), whole, at_start)
        extra = {
            name: self._twin(item, *states[name]) if isinstance(item, nn.Module) else _Kept(states[name])
            for name, item in self._extra.items()
        }
        snapshot = capture(then, extra, between_steps=True)
        snapshot.shared["history"]["sharing_in_extra"] = encode(self._sharing, "", lambda tensor, path: path)
        return then, snapshot

    def _module(self, model: nn.Module, is_saved: bool, with_state: bool = False) -> tuple[Any, Any]:
        """Watches its weights, and returns what is to be copied of it."""
        survey = self._surveys.get(model)
        if survey is None or not survey.is_current():
            survey = self._surveys[model] = Survey(model)
        self._flags.append((survey.parameters, [each.requires_grad for each in survey.parameters]))
        if is_saved:
            self._keeper.watch(survey.parameters, survey.words)
        return survey.changeable, model_state(model) if is_saved and (with_state or survey.has_own_state) else None

    def _twin(self, model: nn.Module, copies: Any, state: Any) -> nn.Module:
        twin = self._surveys[model].twin(copies)
        return twin if state is None else _stand_in(type(model), vars(twin), state_dict=lambda _: state)

    def _optimizer(self, name: str, attributes: dict[str, Any], rest: dict[str, Any]) -> Any:
        fields, groups, state = self._optimizers[name]
        kind, fields = type(self._run.optimizers[name]), fields | attributes | {"param_groups": groups}
        return _stand_in(kind, fields, param_groups=groups, state_dict=lambda _: rest | {"state": state})

    def _versions_of_state(self) -> list[int]:
        states = (each for _, _, state in self._optimizers.values() for each in state.values() if type(each) is dict)
        return [version(value) for each in states for value in each.values() if hasattr(value, "data_ptr")]


def _stand_in(kind: type, fields: dict[str, Any], **members: Any) -> Any:
    """The `members` go in a subclass, since a new attribute would count as a change that the loop has made."""
    other: Any = object.__new__(type(kind.__name__, (kind,), members))
    vars(other).update(fields)
    return other


class _Kept:
    """Stands in for an object in `extra`, or for a part of the engine."""

    per_worker = False

    def __init__(self, state: Any) -> None:
        self._state = state

    def state_dict(self) -> Any:
        return self._state

    def check_state(self, state: Any) -> None:
        raise TypeError("it is only for saving")

    load_state_dict = check_state
