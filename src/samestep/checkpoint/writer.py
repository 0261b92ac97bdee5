"""Saving: each worker writes its slices under a new name, then the main worker adds the manifest."""

import contextlib
import datetime
import errno
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.distributed as dist

from samestep.checkpoint import store
from samestep.checkpoint.capture import Snapshot, capture, find_frozen
from samestep.checkpoint.foresight import foresee
from samestep.checkpoint.format import Reader, check_coverage, write_manifest, write_slices
from samestep.checkpoint.overrides import fixed_values
from samestep.checkpoint.run import Run, checked_extra, chosen_by_main, portable, together
from samestep.checkpoint.schedulers import with_schedulers
from samestep.checkpoint.staging import Staging
from samestep.checkpoint.storage import PARTIAL_PREFIX, Location, Options, StrPath, location, new_token
from samestep.checkpoint.tree import dtype_name
from samestep.tensors import row_count
from samestep.workers.losses import noticing_loss

Report = dict[str, Any]


@dataclass
class Destination:
    """Where one checkpoint goes. `token` keeps its files apart from those of any other attempt."""

    path: Location
    token: str = field(default_factory=new_token)

    def file(self, rank: int) -> Location:
        return self.path / f"worker-{rank}-{self.token}.safetensors"

    def begin(self) -> None:
        store.check_destination(self.path)
        self._mark.write([])

    def publish(self, manifest: dict[str, Any], *, read_back: bool) -> None:
        """Make the written files the checkpoint. With `read_back`, only once a load has been able to open them."""
        if read_back:
            Reader(self.path, manifest).check_headers()
        write_manifest(self.path, manifest)
        store.remove_replaced(self.path, manifest["files"])
        self._mark.delete()

    @property
    def _mark(self) -> Location:
        return self.path / f"{PARTIAL_PREFIX}save-{self.token}"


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

    def write_file(self, destination: Destination) -> Report:
        """Write this worker's file, and return what the manifest needs to know of it."""
        file = destination.file(self._rank)
        for name, crc32 in write_slices(file, self._tensors).items():
            rows = row_count(self._tensors[name].shape)
            piece = {"file": file.name, "offset": self._offsets[name], "rows": rows, "crc32": crc32}
            self._report["tensors"][name]["slices"].append(piece)
        return {**self._report, "file": file.name, "bytes": file.size()}

    def manifest(self, destination: Destination, reports: list[Report]) -> dict[str, Any]:
        """From all workers' reports, once their files are seen to be there."""
        names = destination.path.names()
        for rank, report in enumerate(reports):
            if report["file"] not in names and not store.becomes_visible(destination.path / report["file"]):
                raise RuntimeError(f"worker {rank} does not see the same directory: save to a shared disk or a URL")
        return {**self._header, **_merge(reports)}

    def finish(
        self, destination: Destination, group: dist.ProcessGroup | None, commit: Callable[[dict[str, Any]], None]
    ) -> None:
        """Write, and once every worker in `group` has, let the main one `commit`. All return, or all raise."""

        def on_main(action: Callable[[], Any]) -> Any:
            outcome = [_outcome_of(action) if self._rank == 0 else None]
            if self._world_size > 1:
                dist.broadcast_object_list(outcome, src=0, group=group)
            return outcome[0]

        def publish() -> None:
            try:
                for error in (report for report in reports if isinstance(report, Exception)):
                    raise error
                commit(self.manifest(destination, reports))
            except Exception as error:
                if getattr(error, "errno", None) != errno.EIO:  # In an outage this would only put the error off.
                    with contextlib.suppress(OSError):
                        store.remove_unfinished(destination.path, destination.token)
                raise

        with noticing_loss():
            if (error := on_main(destination.begin)) is None:
                reports: list[Any] = [_outcome_of(partial(self.write_file, destination))]
                if self._world_size > 1:
                    mine, reports = reports[0], [None] * self._world_size
                    dist.gather_object(mine, reports if self._rank == 0 else None, dst=0, group=group)
                error = on_main(publish)
        if isinstance(error, OSError) and error.errno:
            reason = f"{error.strerror} while saving {destination.path}; earlier checkpoints are intact"
            raise OSError(error.errno, reason) from error
        if error is not None:
            raise RuntimeError(f"could not save {destination.path}: {error}") from error


def _outcome_of(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception as error:
        return portable(error)


def _unite(state: dict[str, Any], other: dict[str, Any]) -> None:
    """Add to `state` the entries that only another worker holds."""
    for key, value in other.items():
        if key not in state:
            state[key] = value
        elif isinstance(value, dict) and value != state[key]:
            _unite(state[key], value)


def _merge(reports: list[Report]) -> dict[str, Any]:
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


def save(
    run: Run,
    path: StrPath | Location,
    extra: Mapping[str, Any] | None = None,
    options: Options = None,
    more: Mapping[str, Any] | None = None,
) -> None:
    """Write one checkpoint of `run` and `extra`, replacing any at `path`. Every worker must call it.

    `more` is added to its manifest.
    """

    def stage() -> Write:
        objects = with_schedulers(run, checked_extra(extra))
        header = {"step": run.steps_done, "starting_values": fixed_values(run, objects), "overrides": {}}
        snapshot = capture(run, objects)
        foresee(run, objects, snapshot)
        return Write(run, snapshot, Staging(), {**header, **(more or {})})

    def choose() -> Location:
        store.check_destination(target := location(path, options))
        store.remove_unfinished(target)
        return target

    find_frozen(run)
    write = together(run.workers, "engine.save", stage)
    target = chosen_by_main(run.workers, "engine.save", choose, options)
    destination = Destination(target, run.workers.broadcast("engine.save", new_token()))
    group = run.workers.host_group if run.workers.world_size > 1 else None
    write.finish(destination, group, partial(destination.publish, read_back=True))
