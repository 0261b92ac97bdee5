"""Loading: every worker checks the files and the fit first, and changes anything only once all have agreed."""

import copy
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from samestep.checkpoint import store
from samestep.checkpoint.format import Reader
from samestep.checkpoint.layout import identity, plain_key, read_shard
from samestep.checkpoint.overrides import (
    Values,
    by_owner,
    changes,
    fixed_values,
    not_yet_applied,
    override_state,
)
from samestep.checkpoint.restore_optimizer import OptimizerLoad
from samestep.checkpoint.run import Run, checked_extra, mismatch, on_main, state_of, together
from samestep.checkpoint.tree import decode, encode, tensor_name
from samestep.reporting import listing, warn
from samestep.tensors import is_dtensor
from samestep.workers import Workers

# A checkpoint is meant to move between these.
_FREE_SETTINGS = ("world_size", "strategy")


def open_checked(workers: Workers, path: Path, *, models_only: bool = False) -> Reader:
    """Open a checkpoint on every worker, each checking its share of the checksums."""

    def check() -> Reader:
        # The main worker has found it, and another that called it damaged would have it set aside.
        if not store.becomes_visible(path):
            raise FileNotFoundError(f"worker {workers.rank} does not see {path}: keep checkpoints on a shared disk")
        reader = Reader(path)
        names = [name for name in reader.tensors if not models_only or not name.startswith("optimizers/")]
        reader.verify(names[workers.rank :: workers.world_size])
        return reader

    return together(workers, "loading a checkpoint", check)


class Restore:
    """One worker's load of one checkpoint. Building it runs every check and changes nothing."""

    def __init__(self, run: Run, reader: Reader, extra: dict[str, Any], overrides: Values, models_only: bool) -> None:
        self._run, self._reader, self._device = run, reader, run.workers.device
        self._extra: list[tuple[Any, Any]] = []
        self._loads: list[Callable[[], Any]] = []
        self.warnings: list[str] = []
        try:
            models = self._section("models", run.models)
            if problem := mismatch("models", run.models, run.models.keys() & models if models_only else models):
                raise ValueError(f"{problem}. It holds {listing(models)}; name them with prepare_model(name=...)")
            self._loads += [self._model(f"model {name!r}", model, models[name]) for name, model in run.models.items()]
            if not models_only:
                self._training_state(extra, not_yet_applied(overrides, reader.manifest["overrides"]))
        except ValueError as error:
            raise ValueError(f"{reader.directory} does not fit this run, and nothing was loaded: {error}") from None

    def apply(self) -> None:
        """Load. The user's objects go first: they alone may still refuse, and they can be put back."""
        before = [(item, copy.deepcopy(state_of(item))) for item, _ in self._extra]
        for done, (item, state) in enumerate(self._extra, 1):
            try:
                _set_state(item, state)
            except Exception:
                for changed, old in before[:done]:
                    _set_state(changed, old)
                raise
        for load in self._loads:
            load()

    def _section(self, section: str, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """What is stored for this worker in one section of the manifest."""
        manifest, workers = self._reader.manifest, self._run.workers
        separate = [name for name in manifest["workers"][0][section] if name in wanted]
        if section == "parts":
            separate += [name for name in manifest["shared"][section] if name in wanted and wanted[name].per_worker]
        elif separate and self._run.replicated:
            raise ValueError("each of its workers trained weights of its own, so it loads only with strategy=None")
        if separate and manifest["world_size"] != workers.world_size:
            raise ValueError(
                f"each worker has its own state of {listing(separate)}, so it needs the {manifest['world_size']} "
                f"workers that wrote it, not {workers.world_size}"
            )
        return dict(manifest["shared"][section] | manifest["workers"][workers.rank if separate else 0][section])

    def _decode(self, data: Any, fetch: Callable[[str], Tensor] | None = None) -> Any:
        return decode(data, fetch or self._reader.read, self._device)

    def _training_state(self, extra: dict[str, Any], overrides: Values) -> None:
        run = self._run
        optimizers = self._section("optimizers", run.optimizers)
        if problem := mismatch("optimizers", run.optimizers, optimizers):
            raise ValueError(f"{problem}. To load only the weights, pass models_only=True")
        new_rates = {}
        for name, optimizer in run.optimizers.items():
            load = OptimizerLoad(run, self._reader, name, optimizers[name], overrides.get(name, {}))
            self._loads.append(load.apply)
            self.warnings += load.warnings
            if "lr" in overrides.get(name, {}):
                new_rates[id(optimizer)] = load.groups

        parts, objects = self._section("parts", run.parts), self._section("extra", extra)
        for name in (name for name in run.parts if name in parts):
            state = self._decode(parts[name])
            run.parts[name].check_state(state)
            self._loads.append(partial(run.parts[name].load_state_dict, state))
        for name, item in ((name, item) for name, item in extra.items() if name in objects):
            if isinstance(item, nn.Module):
                self._loads.append(self._model(f"extra[{name!r}]", item, objects[name]))
                continue
            state = self._decode(objects[name], self._fetch_like(state_of(item), f"extra/{name}"))
            override_state(item, state, overrides.get(name, {}), new_rates.get(id(getattr(item, "optimizer", None))))
            self._extra.append((item, state))

        for problem in (mismatch("the engine's state", run.parts, parts), mismatch("extra", extra, objects)):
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

    def _model(self, what: str, model: nn.Module, stored: dict[str, Any]) -> Callable[[], None]:
        state = model.state_dict(keep_vars=True)
        keys = {plain_key(model, key): key for key in state}
        if problem := mismatch(what, keys, stored):
            raise ValueError(problem)
        tied: dict[tuple[Any, ...], str] = {}
        tensors = {}
        for plain, key in keys.items():
            value, name = state[key], tensor_name(stored[plain])
            if name is None or not isinstance(value, Tensor) or key.endswith("_extra_state"):
                state[key] = self._decode(stored[plain])
                continue
            tensors[key] = name
            if nn.parameter.is_lazy(value):
                continue
            if (shape := self._reader.tensors[name]["shape"]) != list(value.shape):
                raise ValueError(f"{what}: {plain} has shape {list(value.shape)} here and {shape} in the checkpoint")
            if stored[first := tied.setdefault(identity(value), plain)] != stored[plain]:
                raise ValueError(f"{what}: {first} and {plain} are tied here and separate in the checkpoint")

        def load() -> None:
            for key, name in tensors.items():
                like = state[key]
                state[key] = read_shard(self._reader, name, like) if is_dtensor(like) else self._reader.view(name)
            model.load_state_dict(state)
            state.clear()

        return load


def _set_state(item: Any, state: Any) -> None:
    if hasattr(item, "load_state_dict"):
        item.load_state_dict(state)
    else:
        item.clear()
        item.update(state)


def restore(
    run: Run, reader: Reader, extra: dict[str, Any], overrides: Values, starting_values: dict[str, Values] | None
) -> None:
    """Load an open checkpoint on every worker, or on none. Without `starting_values`, load only the models."""
    plan = together(
        run.workers, "loading a checkpoint", lambda: Restore(run, reader, extra, overrides, starting_values is None)
    )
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
    path: store.StrPath,
    extra: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    models_only: bool = False,
) -> None:
    """Load the checkpoint at `path`, or the newest in a run's directory. Every worker must call it."""
    if models_only and (extra or overrides):
        raise ValueError("models_only=True loads nothing but weights and buffers: leave out extra and overrides")
    objects = checked_extra(extra)
    resolved = by_owner(overrides, run, objects)
    futures.wait(run.writes)  # Or the disk's speed would decide which checkpoint is the newest.
    reader = open_checked(
        run.workers, on_main(run.workers, "engine.load", lambda: store.locate(path)), models_only=models_only
    )
    restore(run, reader, objects, resolved, None if models_only else fixed_values(run, objects))
