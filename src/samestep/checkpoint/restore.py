"""Loading: every worker checks the files and the fit first, and changes anything only once all have agreed."""

import copy
from collections.abc import Callable, Collection, Mapping
from concurrent import futures
from functools import partial
from typing import Any

from torch import Tensor, nn

from samestep.checkpoint import store
from samestep.checkpoint.averages import plan_average_load
from samestep.checkpoint.changes import lost_changes
from samestep.checkpoint.fetching import fetch, open_once
from samestep.checkpoint.format import Reader
from samestep.checkpoint.in_place import refill_all
from samestep.checkpoint.layout import read_shard
from samestep.checkpoint.meter import Meter
from samestep.checkpoint.model_state import ModelLoad, own_tensors
from samestep.checkpoint.overrides import (
    Values,
    by_owner,
    changes,
    fixed_values,
    not_yet_applied,
    override_state,
)
from samestep.checkpoint.per_worker import PerWorker
from samestep.checkpoint.restore_optimizer import OptimizerLoad
from samestep.checkpoint.run import Run, checked_extra, chosen_by_main, mismatch, plain_dicts, state_of, together
from samestep.checkpoint.schedulers import left_out, warning_for, with_schedulers
from samestep.checkpoint.settings import keys_in
from samestep.checkpoint.storage import Local, Location, Options, StrPath, location
from samestep.checkpoint.tree import decode, encode
from samestep.reporting import listing, warn
from samestep.tensors import is_dtensor
from samestep.workers import Workers

# A checkpoint is meant to move between these.
_FREE_SETTINGS = ("world_size", "strategy")


def open_checked(workers: Workers, path: Location, *, models_only: bool = False) -> Reader:
    """Open a checkpoint on every worker, each checking its share of the checksums."""
    opened = None if isinstance(path, Local) else open_once(workers, path)

    def check() -> Reader:
        # The main worker has found it, and another that called it damaged would have it set aside.
        if opened is None and not store.becomes_visible(path):
            raise FileNotFoundError(f"worker {workers.rank} does not see {path}: use a shared disk or a URL")
        reader = opened or Reader(path)
        names = [name for name in reader.tensors if not models_only or not name.startswith("optimizers/")]
        reader.meter = Meter(f"checking and loading {path}, on worker 0", shown=workers.is_main)
        reader.verify(names[workers.rank :: workers.world_size])
        return reader

    return together(workers, "loading a checkpoint", check)


class Restore:
    """One worker's load of one checkpoint. Building it runs every check and changes nothing."""

    def __init__(self, run: Run, reader: Reader, extra: dict[str, Any], overrides: Values, models_only: bool) -> None:
        self._run, self._reader, self._device = run, reader, run.workers.device
        self._objects: list[tuple[Any, Any]] = []
        self._loads: list[Callable[[], Any]] = []
        self._models: list[ModelLoad] = []
        self.warnings: list[str] = []
        try:
            saved = run.saved_models
            models = self._section("models", saved)
            wanted = [name for name in models if name in saved or not (models_only or name in run.models)]
            if problem := mismatch("models", saved, wanted):
                raise ValueError(f"{problem}. It holds {listing(models)}; name them with prepare_model(name=...)")
            self._history = self._decode(self._section("history", ["changes"]))
            self._changes = self._history.get("changes", {})
            step = reader.manifest["step"]
            self._loads.append(partial(run.changes.load_state_dict, self._changes, step, models_only=models_only))
            reshaped = run.changes.reshaped_buffers(self._changes)
            for name, model in saved.items():
                self._add_model("models", name, model, models[name], keys_in(name, reshaped))
            if not models_only:
                self._training_state(extra, not_yet_applied(overrides, reader.manifest["overrides"]))
            # After the optimizers, which decide the rows. With models_only too, since an average goes with its weights.
            averages = self._section("averages", run.averages)
            for name, average in run.averages.items():
                self._loads.append(plan_average_load(reader, name, average, run.rows, averages.get(name)))
            if problem := mismatch(
                "moving averages", run.averages, run.averages.keys() & averages if models_only else averages
            ):
                self.warnings.append(
                    f"not restored from {reader.directory}, in {problem}. A new one starts from the weights"
                )
        except ValueError as error:
            raise self._misfit(error) from None

    def check_frozen(self) -> None:
        """The one check that needs the other workers, so it comes once all have passed the rest."""
        workers = self._run.workers
        problems = [problem for load in self._models if (problem := load.check_frozen(workers))]
        for theirs in filter(None, workers.exchange("loading a checkpoint", problems)):
            raise self._misfit(theirs[0])

    def _misfit(self, problem: Any) -> ValueError:
        return ValueError(f"{self._reader.directory} does not fit this run, and nothing was loaded: {problem}")

    def apply(self) -> None:
        """Load. The user's objects go first: they alone may still refuse, and they can be put back."""
        before = [(item, copy.deepcopy(item.state_dict())) for item, _ in self._objects]
        for done, (item, state) in enumerate(self._objects, 1):
            try:
                item.load_state_dict(state)
            except Exception:
                for changed, old in before[:done]:
                    changed.load_state_dict(old)
                raise
        del before
        for load in self._loads:
            load()

    def _section(self, section: str, wanted: Any) -> dict[str, Any]:
        """What is stored for this worker in one section of the manifest. Older checkpoints lack some sections."""
        manifest, workers = self._reader.manifest, self._run.workers
        shared = manifest["shared"].get(section, {})
        separate = [name for name in manifest["workers"][0].get(section, {}) if name in wanted]
        if section == "parts":
            separate += [name for name in shared if name in wanted and wanted[name].per_worker]
        elif section == "extra" and self._run.replicated:
            if unmarked := [name for name in separate if not isinstance(wanted[name], PerWorker)]:
                raise ValueError(f"each of its workers has its own {listing(unmarked)}: wrap it in samestep.PerWorker")
            if common := [name for name in shared if isinstance(wanted.get(name), PerWorker)]:
                self.warnings.append(f"{listing(common)} was stored without PerWorker, so all get the main worker's")
        elif separate and self._run.replicated:
            raise ValueError("each of its workers trained weights of its own, so it loads only with strategy=None")
        if separate and manifest["world_size"] != workers.world_size:
            raise ValueError(
                f"each worker has its own state of {listing(separate)}, so it needs the {manifest['world_size']} "
                f"workers that wrote it, not {workers.world_size}"
            )
        return dict(shared | manifest["workers"][workers.rank if separate else 0].get(section, {}))

    def _decode(self, data: Any, read: Callable[[str], Tensor] | None = None) -> Any:
        return decode(data, read or self._reader.read, self._device)

    def _training_state(self, extra: dict[str, Any], overrides: Values) -> None:
        run = self._run
        optimizers = self._section("optimizers", run.optimizers)
        if problem := mismatch("optimizers", run.optimizers, optimizers):
            raise ValueError(f"{problem}. To load only the weights, pass models_only=True")
        new_rates = {}
        for name, optimizer in run.optimizers.items():
            history = self._changes.get("param_groups", {})
            load = OptimizerLoad(run, self._reader, name, optimizers[name], overrides.get(name, {}), history)
            self._loads.append(load.apply)
            self.warnings += load.warnings
            if "lr" in overrides.get(name, {}):
                new_rates[id(optimizer)] = load.groups

        parts, objects = self._section("parts", run.parts), self._section("extra", extra)
        for name in (name for name in run.parts if name in parts):
            state = self._decode(parts[name])
            run.parts[name].check_state(state)
            self._loads.append(partial(run.parts[name].load_state_dict, state))
        dicts, stored_dicts = plain_dicts(extra), {}
        for name, item in ((name, item) for name, item in extra.items() if name in objects):
            if isinstance(item, nn.Module):
                self._add_model("extra", name, item, objects[name])
                continue
            state = self._decode(objects[name], self._fetch_like(state_of(item), f"extra/{name}"))
            override_state(item, state, overrides.get(name, {}), new_rates.get(id(getattr(item, "optimizer", None))))
            if name not in dicts:
                self._objects.append((item, state))
            elif isinstance(state, dict):
                stored_dicts[name] = state
            else:
                raise ValueError(f"extra[{name!r}] is a dict here and a {type(state).__name__} in the checkpoint")
        if stored_dicts:  # Last, once it is clear which memory the others have kept.
            self._loads.append(partial(self._refill, extra, stored_dicts))

        if lost := lost_changes(self._changes):
            self.warnings.append(lost)
        # Of what `engine.checkpoint` was given and this load was not, `load` tells.
        unclaimed = [name for name in objects if name in extra or name not in run.extra]
        for problem in (mismatch("the engine's state", run.parts, parts), mismatch("extra", extra, unclaimed)):
            if problem:
                self.warnings.append(f"not restored from {self._reader.directory}, in {problem}")
        self._compare_settings(self._reader.manifest["settings"])

    def _compare_settings(self, stored: dict[str, Any]) -> None:
        free = _FREE_SETTINGS if stored.get("bitwise") else (*_FREE_SETTINGS, "threads")
        changed = [
            f"{key} is {value!r} and was {stored[key]!r}"
            for key, value in self._run.settings.items()
            if key not in free and stored.get(key, value) != value
        ]
        if changed:
            self.warnings.append(f"this run will not continue exactly as the stored one would: {'; '.join(changed)}")

    def _fetch_like(self, current: Any, path: str) -> Callable[[str], Tensor]:
        """Reads a tensor sharded if the one at its place in `current` is, like an average of FSDP weights."""
        tensors: dict[str, Tensor] = {}

        def note(tensor: Tensor, name: str) -> str:
            tensors[name] = tensor
            return name

        encode(current, path, note)
        reader = self._reader
        return lambda name: (
            read_shard(reader, name, tensors[name]) if is_dtensor(tensors.get(name)) else reader.read(name)
        )

    def _add_model(
        self, section: str, name: str, model: nn.Module, stored: dict[str, Any], reshaped: Collection[str] = ()
    ) -> None:
        what = f"model {name!r}" if section == "models" else f"extra[{name!r}]"
        unlisted = self._section("unlisted", [f"{section}/{name}"]).get(f"{section}/{name}", {})
        self._models.append(ModelLoad(what, model, self._reader, self._device, stored, unlisted, reshaped))
        self._loads.append(self._models[-1].apply)

    def _refill(self, extra: dict[str, Any], stored: dict[str, Any]) -> None:
        dicts = plain_dicts(extra)
        others: list[Any] = [[each.state, each.param_groups] for each in self._run.optimizers.values()]
        for item in (*self._run.models.values(), *(item for name, item in extra.items() if name not in dicts)):
            others.append(own_tensors(item) if isinstance(item, nn.Module) else item.state_dict())
        refill_all(dicts, stored, others, self._history.get("sharing_in_extra", {}))


def restore(
    run: Run, reader: Reader, extra: dict[str, Any], overrides: Values, starting_values: dict[str, Values] | None
) -> None:
    """Load an open checkpoint on every worker, or on none. Without `starting_values`, load only the models."""
    models_only, is_remote = starting_values is None, not isinstance(reader.directory, Local)
    if is_remote:
        fetch(run, reader, extra, models_only, bulk=False)
    plan = together(run.workers, "loading a checkpoint", lambda: Restore(run, reader, extra, overrides, models_only))
    plan.check_frozen()
    if is_remote:
        fetch(run, reader, extra, models_only, bulk=True)
    if starting_values is not None and (
        changed := changes(reader.manifest["starting_values"], starting_values, overrides)
    ):
        plan.warnings.append(changed)

    def apply() -> None:
        for message in plan.warnings if run.workers.is_main else ():
            warn(message)
        plan.apply()

    together(run.workers, "loading a checkpoint", apply)


def load(
    run: Run,
    path: StrPath,
    extra: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    models_only: bool = False,
    options: Options = None,
) -> None:
    """Load the checkpoint at `path`, or the newest in a run's directory. Every worker must call it."""
    if models_only and (extra or overrides):
        raise ValueError("models_only=True loads nothing but weights and buffers: leave out extra and overrides")
    objects = checked_extra(extra) if models_only else with_schedulers(run, checked_extra(extra))
    resolved = by_owner(overrides, run, objects)
    futures.wait(run.writes)  # Or the disk's speed would decide which checkpoint is the newest.
    located = chosen_by_main(run.workers, "engine.load", lambda: store.locate(location(path, options)), options)
    reader = open_checked(run.workers, located, models_only=models_only)
    if models_only:
        restore(run, reader, objects, resolved, None)
        return
    # The others that `engine.checkpoint` was given may be meant to stay, as a record of the best score is.
    staying = [name for name, item in run.extra.items() if not any(item is each for each in objects.values())]
    restore(run, reader, objects, resolved, fixed_values(run, objects))
    forgotten = left_out(run, run.extra | objects)
    if staying and extra != {} and run.workers.is_main:
        warn(
            f"engine.load has left {listing(staying)} of engine.checkpoint's extra as they are. To take them back too, "
            "pass extra= to engine.save and engine.load; if they are meant to stay, pass extra={} to engine.load"
        )
    if forgotten and run.workers.is_main:
        warn(warning_for(forgotten, "engine.save and engine.load"))
