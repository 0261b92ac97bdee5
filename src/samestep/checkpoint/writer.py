"""Saving: each worker writes its slices under a temporary name, then the main worker adds the manifest and renames."""

import datetime
import re
import secrets
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from samestep.checkpoint import store
from samestep.checkpoint.capture import Snapshot, capture, find_frozen
from samestep.checkpoint.foresight import foresee
from samestep.checkpoint.format import Reader, check_coverage, write_manifest, write_slices
from samestep.checkpoint.overrides import fixed_values
from samestep.checkpoint.run import Run, checked_extra, on_main, portable, together
from samestep.checkpoint.schedulers import with_schedulers
from samestep.checkpoint.staging import Staging
from samestep.checkpoint.tree import dtype_name
from samestep.tensors import row_count


@dataclass
class Destination:
    """Where one checkpoint goes. `token` keeps its files apart from those of any other attempt."""

    path: Path
    parent: Path
    token: str

    @property
    def partial(self) -> Path:
        return self.parent / f"{store.PARTIAL_PREFIX}{self.path.name}-{self.token}"

    def file(self, rank: int) -> Path:
        return self.partial / f"worker-{rank}-{self.token}.safetensors"

    def publish(self, *, read_back: bool) -> None:
        """Make the written files the checkpoint. With `read_back`, only once a load has been able to open them."""
        if read_back:
            Reader(self.partial).check_headers()
        store.publish(self.partial, self.path)


def new_token() -> str:
    """Eight hex digits that owe nothing to the run's seed."""
    return secrets.token_hex(4)


class Write:
    """One worker's part in one save. It holds copies, so training may go on while `finish` runs."""

    def __init__(self, run: Run, snapshot: Snapshot, staging: Staging, header: dict[str, Any]) -> None:
        self._rank, self._world_size = run.workers.rank, run.workers.world_size
        self._tensors = staging.copy(snapshot.to_write())
        self._header = {
            "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds"),
            "world_size": self._world_size,
            "settings": dict(run.settings),
            **header,
        }
        self._offsets = {name: snapshot.slices[name].offset for name in self._tensors}
        self._report: dict[str, Any] = {
            "shared": snapshot.shared if self._rank == 0 else {"optimizers": snapshot.shared["optimizers"]},
            "own": snapshot.own,
            # The main worker also lists what it leaves to others, so that a tensor which nobody wrote is noticed.
            "tensors": {
                name: {"dtype": dtype_name(piece.data.dtype), "shape": piece.shape, "slices": []}
                for name, piece in snapshot.slices.items()
                if self._rank in (0, piece.writer)
            },
        }

    def write_file(self, destination: Destination) -> dict[str, Any] | Exception:
        """Write this worker's file, and return what the main worker needs to know of it, or the error."""
        file = destination.file(self._rank)
        try:
            destination.partial.mkdir(exist_ok=True)
            for name, crc32 in write_slices(file, self._tensors).items():
                rows = row_count(self._tensors[name].shape)
                piece = {"file": file.name, "offset": self._offsets[name], "rows": rows, "crc32": crc32}
                self._report["tensors"][name]["slices"].append(piece)
            return {**self._report, "file": file.name, "bytes": file.stat().st_size}
        except Exception as error:
            return portable(error)

    def finish(self, destination: Destination, group: dist.ProcessGroup | None, commit: Callable[[], None]) -> None:
        """Write, and once every worker in `group` has, let the main one `commit`. All return, or all raise."""
        reports: list[Any] = [self.write_file(destination)]
        if self._world_size > 1:
            mine, reports = reports[0], [None] * self._world_size
            dist.gather_object(mine, reports if self._rank == 0 else None, dst=0, group=group)
        outcome = [self._publish(destination, reports, commit) if self._rank == 0 else None]
        if self._world_size > 1:
            dist.broadcast_object_list(outcome, src=0, group=group)
        if isinstance(error := outcome[0], OSError) and error.errno:
            reason = f"{error.strerror} while saving {destination.path}; earlier checkpoints are intact"
            raise OSError(error.errno, reason) from error
        if error is not None:
            raise RuntimeError(f"could not save {destination.path}: {error}") from error

    def _publish(self, destination: Destination, reports: list[Any], commit: Callable[[], None]) -> Exception | None:
        try:
            for rank, report in enumerate(reports):
                if isinstance(report, Exception):
                    raise report
                if not store.becomes_visible(destination.file(rank)):
                    raise RuntimeError(f"worker {rank} does not see the same directory: save to a shared disk")
            write_manifest(destination.partial, {**self._header, **_merge(reports)})
            commit()
        except Exception as error:
            shutil.rmtree(destination.partial, ignore_errors=True)
            return portable(error)
        return None


def _unite(state: dict[str, Any], other: dict[str, Any]) -> None:
    """Add to `state` the entries that only another worker holds."""
    for key, value in other.items():
        if key not in state:
            state[key] = value
        elif isinstance(value, dict) and value != state[key]:
            _unite(state[key], value)


def _merge(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """The manifest's account of state and tensors, from every worker's."""
    shared, tensors = reports[0]["shared"], reports[0]["tensors"]
    for report in reports[1:]:
        for name, optimizer in report["shared"]["optimizers"].items():
            _unite(shared["optimizers"][name]["state"], optimizer["state"])
        for name, entry in report["tensors"].items():
            merged = tensors.setdefault(name, {**entry, "slices": []})
            if (merged["dtype"], merged["shape"]) != (entry["dtype"], entry["shape"]):
                raise ValueError(f"the workers disagree on the type or shape of {name}")
            merged["slices"] = sorted(merged["slices"] + entry["slices"], key=lambda piece: piece["offset"])
    check_coverage(tensors)
    return {
        "files": {report["file"]: report["bytes"] for report in reports},
        "shared": shared,
        "workers": [report["own"] for report in reports],
        "tensors": tensors,
    }


def save(run: Run, path: store.StrPath, extra: Mapping[str, Any] | None = None) -> None:
    """Write one checkpoint of `run` and `extra`, replacing any at `path`. Every worker must call it."""

    def stage() -> Write:
        objects = with_schedulers(run, checked_extra(extra))
        header = {"step": run.steps_done, "starting_values": fixed_values(run, objects), "overrides": {}}
        snapshot = capture(run, objects)
        foresee(run, objects, snapshot)
        return Write(run, snapshot, Staging(), header)

    def choose() -> Destination:
        target = store.absolute(path)
        store.check_destination(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        # An existing directory may be a mount point, and files cannot be renamed into one.
        parent = target if target.exists() else target.parent
        store.remove_partials(parent, re.escape(target.name))
        return Destination(target, parent, new_token())

    find_frozen(run)
    write = together(run.workers, "engine.save", stage)
    destination = on_main(run.workers, "engine.save", choose)
    group = run.workers.host_group if run.workers.world_size > 1 else None
    write.finish(destination, group, lambda: destination.publish(read_back=True))
