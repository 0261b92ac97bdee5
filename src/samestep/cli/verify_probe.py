"""Runs a script, unmodified, with an engine that records each step and keeps checkpoints in a scratch directory."""

import inspect
import json
import os
import pickle
import re
import signal
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import samestep
from samestep.checkpoint import store
from samestep.checkpoint.storage import Local, StrPath, location
from samestep.cli.scripts import EnoughSteps, rounds_coarsely, run_with, set_threads
from samestep.cli.verify_variables import Value, script_values, tensor_checksum, tensor_digest, tensor_sample
from samestep.nested import children, tensors_in

START = -1


@dataclass
class Trial:
    """One execution of the script."""

    command: list[str]
    output: Path
    checkpoints: Path
    steps: int
    threads: int
    kill_after: int | None = None
    """Save after this many steps, run one more, and die."""


@dataclass
class Record:
    """What one worker saw of one step. The record of `START` holds the weights before the first."""

    index: int
    facts: dict[str, Any]
    data: dict[tuple[int, int], list[list[int]]] = field(default_factory=dict)
    """By global batch and place in it: for each field of the micro-batch, a checksum of each sample."""
    inputs: list[str] = field(default_factory=list)
    """A digest of each tensor that a prepared model was called with, in training."""
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    own_losses: list[float] = field(default_factory=list)
    """What this worker passed to `engine.backward`."""
    losses: list[float] = field(default_factory=list)
    """Each update's loss, over all workers."""
    checksums: dict[str, int] = field(default_factory=dict)
    samples: dict[str, np.ndarray] = field(default_factory=dict)
    optimizer_checksums: dict[str, int] = field(default_factory=dict)
    """Empty on several workers without `bitwise`, where they could not be compared."""
    values: dict[str, Value] = field(default_factory=dict)
    """What the script's variables hold."""


def read_records(output: Path, rank: int) -> dict[int, Record]:
    """The records that one worker of a trial has left, by step."""
    records = (pickle.loads(file.read_bytes()) for file in output.glob(f"record-{rank}-*"))
    return {record.index: record for record in sorted(records, key=lambda record: record.index)}


def read_warnings(output: Path) -> list[str]:
    """The engine's warnings on all workers of a trial."""
    return [json.loads(line) for file in sorted(output.glob("warnings-*")) for line in file.read_text().splitlines()]


def _checksums(state: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(state, Tensor):
        yield path, tensor_checksum(state)
    elif isinstance(state, int | float):
        yield path, zlib.crc32(repr(state).encode())
    else:
        for key, item in state.items() if isinstance(state, dict) else enumerate(children(state) or ()):
            yield from _checksums(item, f"{path}.{key}")


def _fields(batch: Any) -> Iterator[list[int]]:
    """For each field of a batch, its samples' checksums. Objects that hide their contents are passed over."""
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        batch = torch.from_numpy(np.array(batch))
    items = children(batch)
    if isinstance(batch, Tensor):
        if batch.dim() and not batch.is_nested:
            yield [tensor_checksum(row.clone()) for row in batch]
    elif items and all(isinstance(item, str) for item in items):
        yield [zlib.crc32(item.encode(errors="replace")) for item in items]
    else:
        for item in items or ():
            yield from _fields(item)


class _WatchedStep:
    """A step that notes the micro-batches of the first pass over it, and the batches that `over` gets."""

    def __init__(self, step: Any, engine: Any, record: Record) -> None:
        self._step, self._engine, self._record, self._passes = step, engine, record, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        first = self._passes == 1
        for batch in self._step:
            if first and not self._engine.is_filler:
                self._record.data[0, self._engine._machine.batch.place] = list(_fields(batch))
            yield batch

    def over(self, batch: Any, micro_batch_size: int | None = None) -> Any:
        self._record.facts["micro_batch_size"] = micro_batch_size
        if self._engine.is_main:
            number = 1 + max((number for number, _ in self._record.data), default=0)
            self._record.data[number, 0] = list(_fields(batch))
        return self._step.over(batch, micro_batch_size)


class _InputWatch:
    """A forward pre-hook that notes a model's inputs. In a copy of the model it notes nothing."""

    def __init__(self, digests: list[str] | None = None) -> None:
        self._digests = digests

    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._digests is not None and torch.is_grad_enabled():
            with suppress(Exception):  # Under vmap, for one, a tensor has no values to read.
                self._digests += map(tensor_digest, tensors_in((args, kwargs)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _InputWatch, ()


def recording_engine(trial: Trial) -> type:
    """A subclass of `Engine` for one trial. It relies on the public methods, and on `_run` for what is prepared."""
    engine_class: Any = samestep.Engine

    def scratch(path: StrPath) -> Path:
        if "://" in str(path):  # A trial never writes there.
            return trial.checkpoints.joinpath("url", *re.findall(r"\w[\w.-]*", str(path).rpartition("@")[2]))
        return trial.checkpoints.joinpath(*Path(location(path).address).resolve().parts[1:])

    class Engine(engine_class):
        def __init__(self, *, seed: int | None = None, **options: Any) -> None:
            # A script that leaves the seed to chance is tested on one draw.
            super().__init__(seed=0 if seed is None else seed, **options)
            self.__facts = {"precision": "fp32", "bitwise": False, "strategy": "auto", **options, "loaders": {}}
            self.__extra: dict[str, Any] = {}
            self.__inputs: list[str] = []
            self.__own_losses: list[float] = []
            self.__record: Record | None = None
            self.__directory: Path | None = None
            self.__done: int | None = None

        def prepare_model(self, model: nn.Module, **options: Any) -> Any:
            prepared = super().prepare_model(model, **options)
            if not isinstance(model, torch.jit.ScriptModule):
                model.register_forward_pre_hook(_InputWatch(self.__inputs), with_kwargs=True)
            return prepared

        def prepare_data_loader(self, loader: Any, **options: Any) -> Any:
            prepared = super().prepare_data_loader(loader, **options)
            self.__facts["loaders"][id(prepared)] = options
            return prepared

        def checkpoint(self, directory: StrPath, **options: Any) -> Any:
            self.__directory = scratch(directory)
            done = super().checkpoint(
                self.__directory, **{**options, "every": trial.kill_after, "storage_options": None}
            )
            self.__extra = dict(options.get("extra") or {})
            return done

        def track(self, sink: Any) -> None:
            """A trial is no run of the user's, and must not show up among them."""

        def save(self, path: StrPath, **options: Any) -> Any:
            return super().save(scratch(path), **options)

        def load(self, path: StrPath, **options: Any) -> Any:
            return super().load(scratch(path) if scratch(path).exists() else path, **options)

        def steps(self, loader: Any = None, **options: Any) -> Iterator[Any]:
            first = loader[0] if isinstance(loader, tuple) and loader else loader
            self.__facts["loader"] = self.__facts["loaders"].get(id(first), {})
            for step in super().steps(loader, **{**options, "progress": False}):
                self.__record = self.__begin(step.index)
                try:
                    yield _WatchedStep(step, self, self.__record)
                finally:
                    record, self.__record = self.__record, None
                self.__end(record)

        def backward(self, loss: Tensor, **options: Any) -> Any:
            result = super().backward(loss, **options)
            if not self.is_filler:
                self.__own_losses.append(loss.item())
            return result

        def step(self, *optimizers: Any, **options: Any) -> Any:
            record = self.__record or self.__begin(self.__done or 0)
            record.facts["rounds"] |= rounds_coarsely(record.facts["precision"], optimizers)
            for number, optimizer in enumerate(optimizers):
                for place, group in enumerate(optimizer.param_groups):
                    where = f"group {place} of optimizer {len(record.losses) + number}"
                    for key, value in group.items():
                        if isinstance(value, int | float | tuple) or (isinstance(value, Tensor) and value.numel() == 1):
                            value = value.item() if isinstance(value, Tensor) else value
                            record.hyperparameters[f"{key} in {where}"] = value
            result = super().step(*optimizers, **options)
            record.losses.append(float(result.loss))
            if self.__record is None:  # A plain loop, in which each update is a step.
                self.__end(record)
            return result

        def __begin(self, index: int) -> Record:
            facts = {key: self.__facts[key] for key in ("precision", "bitwise", "strategy")}
            loader: dict[str, Any] = self.__facts.get("loader") or next(iter(self.__facts["loaders"].values()), {})
            facts |= {key: loader.get(key) for key in ("micro_batch_size", "batch_size_is", "shard")}
            facts["rounds"] = rounds_coarsely(facts["precision"], ())
            facts["checkpoints"] = self.__directory is not None
            if self.__done is None:
                self.__write(Record(START, facts))
            return Record(index, facts)

        def __end(self, record: Record) -> None:
            record.inputs, record.own_losses = self.__inputs.copy(), self.__own_losses.copy()
            self.__inputs.clear()
            self.__own_losses.clear()
            self.__write(record)
            self.__done = record.index + 1
            if trial.kill_after is not None and self.__done > trial.kill_after and self.__directory is not None:
                deadline = time.monotonic() + 600
                saved = Local(self.__directory) / store.step_name(trial.kill_after)
                while not store.is_checkpoint(saved) and time.monotonic() < deadline:
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
            if self.__done >= trial.steps:
                raise EnoughSteps

        def __write(self, record: Record) -> None:
            models, optimizers = self._run.models, self._run.optimizers
            for name, model in models.items():
                for key, value in self.full_state_dict(model).items():
                    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                        record.checksums[f"{name}.{key}"] = tensor_checksum(value)
                        record.samples[f"{name}.{key}"] = tensor_sample(value)
            for name, optimizer in optimizers.items() if self.world_size == 1 or record.facts["bitwise"] else ():
                state = self.full_state_dict(optimizer).get("state")
                record.optimizer_checksums.update(_checksums(state, f"{name}.state"))
            record.values = script_values(models, optimizers, self.__extra)
            (trial.output / f"record-{self.rank}-{record.index}").write_bytes(pickle.dumps(record))

    return Engine


def _note_warnings(file: Path) -> None:
    """Appends each warning that samestep raises to `file`, at once, since the trial may end in a kill."""
    show = warnings.showwarning

    def note(message: Any, *args: Any, **options: Any) -> None:
        show(message, *args, **options)
        # A warning's own file is the script's, so only the stack tells who raised it.
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") in (__name__, "warnings", "_py_warnings"):
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__", "").startswith("samestep."):
            with file.open("a") as lines:
                print(json.dumps(str(message)), file=lines)

    warnings.showwarning = note


def run_script(trial: Trial) -> None:
    """Run the script in this worker as `python` would, with its output in a file."""
    rank = os.environ.get("RANK", 0)
    _note_warnings(trial.output / f"warnings-{rank}")
    set_threads(trial.threads)
    run_with(recording_engine(trial), trial.command, trial.output / f"log-{rank}")
