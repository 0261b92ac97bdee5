"""What a checkpoint is taken of."""

import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from samestep.checkpoint.averages import Average
from samestep.checkpoint.changes import Changes
from samestep.checkpoint.in_place import Span
from samestep.checkpoint.per_worker import PerWorker
from samestep.checkpoint.storage import Location, Options, location
from samestep.reporting import listing
from samestep.workers import Workers
from samestep.workers.losses import note_origin

T = TypeVar("T")


class Part(Protocol):
    """A piece of the engine's own state, such as the loss scale or a loader's place in its data."""

    @property
    def per_worker(self) -> bool:
        """Whether each worker's state is its own, so that loading needs the same number of workers."""

    def state_dict(self) -> dict[str, Any]:
        """The state, as nested plain values and tensors."""

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise `ValueError` if `state` cannot be loaded. Called before anything is changed."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take on a state that `check_state` has accepted."""


@dataclass
class Run:
    """Everything that an engine has prepared."""

    workers: Workers
    models: dict[str, nn.Module] = field(default_factory=dict)
    unsaved: set[str] = field(default_factory=set)
    """The models that were prepared with `save=False`."""
    base_weights: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each model with `save="trainable"`: the checksums of its weights when it was prepared."""
    frozen: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Those of them that were frozen, and still held, at the latest save."""
    export_layout: Callable[[nn.Module], Any] = lambda model: None
    """Plain data about a model that `samestep export` needs, such as its config."""
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    rows: dict[Tensor, range] = field(default_factory=dict)
    """For parameters whose optimizer state is sharded: the rows for which this worker holds it."""
    averages: dict[str, Average] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """Plain facts about the run, such as its precision."""
    replicated: bool = True
    """False if each worker trains weights of its own."""
    shards: int = 1
    """Over how many workers one copy of the weights is cut."""
    updates_begun: Callable[[], int | None] = lambda: 0
    """It grows just before an optimizer changes anything. None if one does so in every backward pass."""
    adopt: Callable[[Optimizer], None] = lambda optimizer: None
    """Tells the engine that an optimizer has gained parameters, so that `rows` covers them."""
    write_record: Callable[[], None] = lambda: None
    """Stores the record of the steps so far. Any thread of any worker may call it."""
    writes: list[Future[None]] = field(default_factory=list)
    """The background work of the latest save, until its outcome has been taken."""
    extra: dict[str, Any] = field(default_factory=dict)
    """What `engine.checkpoint` was given."""
    shared_in_extra: dict[str, Span] = field(default_factory=dict)
    """Where those of its values were that then shared memory."""
    changes: Changes = field(init=False)
    rehearsed: set[str] = field(default_factory=set)
    """The objects whose load has been tried."""
    twins: dict[nn.Module, Any] = field(default_factory=dict)
    """Until then, the models as they were at the start, on the same tensors."""
    foreseen: set[str] = field(default_factory=set)
    """The warnings that saves have given."""

    def __post_init__(self) -> None:
        # With a cycle, an engine that is dropped would keep its models' memory until the next collection.
        self.changes = Changes(weakref.proxy(self))

    @property
    def saved_models(self) -> dict[str, nn.Module]:
        return {name: model for name, model in self.models.items() if name not in self.unsaved}

    @property
    def steps_done(self) -> int:
        return self.parts["progress"].state_dict()["step"] if "progress" in self.parts else 0


def checked_extra(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's `extra`, once each object in it is known to be restorable."""
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra must name its objects, as in extra={{'scheduler': scheduler}}, not be {extra!r}")
    for name, item in (extra or {}).items():
        if not isinstance(name, str) or name.startswith("$"):
            raise TypeError(f"the names in extra must be strings that do not start with '$', not {name!r}")
        item = item.obj if isinstance(item, PerWorker) else item
        if not isinstance(item, dict) and not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise TypeError(
                f"extra[{name!r}] is a {type(item).__name__}, which cannot be restored in place: "
                "keep it in a dict, or give it state_dict and load_state_dict methods"
            )
    return dict(extra or {})


def state_of(item: Any) -> Any:
    """The state of one object in `extra`."""
    return item.state_dict() if hasattr(item, "load_state_dict") else dict(item)


def plain_dicts(extra: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `extra` that have no methods to restore them."""
    return {name: item for name, item in extra.items() if not hasattr(item, "load_state_dict")}


def mismatch(what: str, here: Any, stored: Any) -> str:
    """The names that only the script has, or only the checkpoint. Empty if there are none."""
    problems = []
    if new := [name for name in here if name not in stored]:
        problems.append(f"the checkpoint lacks {listing(new)}")
    if old := [name for name in stored if name not in here]:
        problems.append(f"the script lacks {listing(old)}")
    return f"{what}: {', and '.join(problems)}" if problems else ""


def portable(error: Exception) -> Exception:
    """An error with the same message that is sure to survive the trip to another worker."""
    if type(error).__module__.partition(".")[0] in ("builtins", "samestep"):
        return error
    return RuntimeError(f"{type(error).__name__}: {error}")


def together(workers: Workers, call: str, action: Callable[[], T]) -> T:
    """Run `action` on every worker. If it raises on any, raise on all, so that none is left waiting.

    All raise the same type of error, so that they all handle it alike.
    """
    try:
        result = action()
    except Exception as error:
        sent = portable(error)
        rank, first = next(each for each in enumerate(workers.exchange(call, sent)) if each[1] is not None)
        if type(first) is type(sent):
            raise
        note_origin(first, rank)
        raise first from error
    for rank, failure in enumerate(workers.exchange(call, None)):
        if failure is not None:
            note_origin(failure, rank)
            raise failure
    return result


def on_main(workers: Workers, call: str, action: Callable[[], T]) -> T:
    """Run `action` on the main worker, and give every worker its result or its error."""
    return cast(T, workers.broadcast(call, together(workers, call, lambda: action() if workers.is_main else None)))


def chosen_by_main(workers: Workers, call: str, choose: Callable[[], Location], options: Options) -> Location:
    """Where the main worker says. Only the address travels, so each worker uses its own credentials."""
    chosen = together(workers, call, lambda: choose() if workers.is_main else None)
    address = workers.broadcast(call, chosen.address if chosen else "")
    return together(workers, call, lambda: chosen or location(address, options))
