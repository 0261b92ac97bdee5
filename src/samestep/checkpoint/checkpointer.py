"""A run's checkpoints over time: resuming from the newest whole one, and saving in the background."""

import contextlib
import signal
from collections.abc import Iterator, Mapping
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from samestep.checkpoint import ray_storage, store
from samestep.checkpoint.capture import capture
from samestep.checkpoint.format import DamagedCheckpointError, Reader
from samestep.checkpoint.overrides import Values, by_owner, initial_values, record
from samestep.checkpoint.restore import open_checked, restore
from samestep.checkpoint.run import Run, checked_extra, on_main, together
from samestep.checkpoint.signals import StopRequest
from samestep.checkpoint.writer import Destination, Staging, Write, new_token
from samestep.reporting import warn
from samestep.workers.devices import under_ray

# How long an error waits for the write in flight before it is shown. The write goes on until the process exits.
_GRACE_SECONDS = 5.0


class Checkpointer:
    """Saves `run` and `extra` in `directory` every `every` steps, and keeps the newest `keep` (None: all).

    Every worker builds one and makes the same calls on it, starting with `resume`.
    """

    def __init__(
        self,
        run: Run,
        directory: store.StrPath,
        every: int | None = None,
        keep: int | None = 3,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        for name, value in (("every", every), ("keep", keep)):
            if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, or None, not {value!r}")
        self.directory = store.absolute(directory)
        self._run, self._workers = run, run.workers
        self._every, self._keep, self._extra = every, keep, checked_extra(extra)
        # State that cannot be saved should fail now, not hours later at the first save.
        together(self._workers, "engine.checkpoint", lambda: capture(run, self._extra))
        self._starting_values = initial_values(run, self._extra)
        self._overrides: Values = {}
        self._group = self._workers.new_host_group() if self._workers.world_size > 1 else None
        self._thread = futures.ThreadPoolExecutor(1, "samestep-checkpoint")
        self._pending: list[futures.Future[None]] = []
        self._staging, self._reserved = Staging(), False
        self._stop = StopRequest(announce=self._workers.is_main)
        self._token = self._workers.broadcast("engine.checkpoint", new_token())
        self._saved: int | None = None
        self._lock: IO[str] | None = None
        self._left: list[int] | None = None

    @property
    def signal(self) -> int:
        """The signal that has asked this worker to stop, or 0."""
        return self._stop.signal

    def resume(self, overrides: Mapping[str, Any] | None = None) -> bool:
        """Claim the directory and load its newest whole checkpoint. False if it has none."""
        resolved = by_owner(overrides, self._run, self._extra)
        try:
            on_main(self._workers, "engine.checkpoint", self._claim)
            self._check_shared_disk()
            reported = (
                on_main(self._workers, "engine.checkpoint", lambda: ray_storage.fetch(self.directory))
                if under_ray()
                else None
            )
            reader, damaged = self._newest_whole()
            if reader is None:
                return False
            restore(self._run, reader, self._extra, resolved, self._starting_values)
            on_main(self._workers, "engine.checkpoint", lambda: self._set_aside(damaged, reader.directory))
        except BaseException:
            self._release()
            raise
        self._saved = int(reader.directory.name.removeprefix("step-"))
        self._carry_on(reader.manifest, resolved)
        if under_ray() and reported != self._saved:
            self._pending.append(ray_storage.report(reader.directory, self._saved, self._workers.is_main, lambda: None))
        return True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Held around the training loop: turns SIGTERM and Ctrl-C into `signal`, and lets the last write finish."""
        on_main(self._workers, "engine.steps", self._claim)
        try:
            with self._stop.listening():
                try:
                    yield
                except (GeneratorExit, SystemExit):
                    self.wait()
                    raise
                except BaseException:
                    futures.wait(self._pending, timeout=_GRACE_SECONDS)
                    raise
                self.wait()
        except GeneratorExit:
            if self.signal:  # The script left the loop before the request could be met, so it gets the signal back.
                signal.raise_signal(self.signal)
            raise
        finally:
            if all(future.done() for future in self._pending):
                self._release()
        if self.signal:  # It came during the last save.
            raise SystemExit(128 + self.signal)

    def after_step(self, steps_done: int) -> None:
        """Raise the error of a write that has failed, and save if it is time to."""
        if self._pending and (self._pending[0].done() and self._pending[0].exception()):
            self.wait()
        self._saved = None
        if self._every is not None and steps_done % self._every == 0:
            self.save(steps_done)
        elif self._every is not None and not self._reserved:
            # The optimizers have state by now. Parts and extra are left out, since asking for theirs may be collective.
            tensors = capture(replace(self._run, parts={}), {}).to_write()
            self._pending.append(self._thread.submit(self._staging.reserve, tensors))
        self._reserved = True

    def save(self, steps_done: int) -> None:
        """Copy the state now and write it in the background, unless this step is saved already."""
        if steps_done == self._saved:
            return
        self.wait()
        destination = Destination(self.directory / store.step_name(steps_done), self.directory, self._token)
        header = {"step": steps_done, "starting_values": self._starting_values, "overrides": self._overrides}
        if destination.path.exists():  # Its files must keep their names until the new ones are whole.
            destination.token = self._workers.broadcast("saving a checkpoint", new_token())
        write = Write(self._run, capture(self._run, self._extra), self._staging, header)
        written = self._thread.submit(self._finish, write, destination, steps_done)
        self._pending.append(written)
        self._saved = steps_done
        if under_ray():
            self._pending.append(
                ray_storage.report(destination.path, steps_done, self._workers.is_main, written.result)
            )

    def wait(self) -> None:
        """Block until the write in flight is whole, and raise its error if it failed."""
        futures.wait(self._pending)
        pending, self._pending = self._pending, []
        for future in pending:
            if (error := future.exception()) is not None:
                self._saved = None
                raise error

    def _finish(self, write: Write, destination: Destination, step: int) -> None:
        write.finish(destination, self._group)
        if not self._workers.is_main:
            return
        # The script has loaded an earlier checkpoint and gone on from there, so a resume must not take these.
        for path in (path for later, path in store.checkpoints(self.directory).items() if later > step):
            store.set_aside(path, "abandoned")
        if self._keep is not None:
            store.prune(self.directory, step, self._keep)

    def _claim(self) -> None:
        if self._lock is not None:
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        self._lock = store.lock(self.directory)
        if self._left is not None and self._left != list(store.checkpoints(self.directory)):
            self._lock.close()
            self._lock = None
            raise RuntimeError(f"another run has changed {self.directory} since this one's last step: start again")
        store.remove_partials(self.directory, r"step-\d+")

    def _release(self) -> None:
        """Let go of the directory between loops, so that a process which lives on does not hold it for ever."""
        if self._lock is not None:
            with self._lock, contextlib.suppress(OSError):
                self._left = list(store.checkpoints(self.directory))
            self._lock = None

    def _check_shared_disk(self) -> None:
        probe = Destination(self.directory / store.step_name(0), self.directory, self._token).partial

        def look() -> None:
            if not store.becomes_visible(probe):
                raise RuntimeError(
                    f"worker {self._workers.rank} does not see the main worker's checkpoint directory at "
                    f"{self.directory}: give all workers one directory on a shared disk"
                )

        on_main(self._workers, "engine.checkpoint", probe.mkdir)
        try:
            together(self._workers, "engine.checkpoint", look)
        finally:
            if self._workers.is_main:
                probe.rmdir()

    def _newest_whole(self) -> tuple[Reader | None, dict[Path, str]]:
        """The newest checkpoint that passes its checks, and what is wrong with each newer one."""
        damaged: dict[Path, str] = {}
        for name in on_main(
            self._workers,
            "engine.checkpoint",
            lambda: [path.name for path in store.checkpoints(self.directory).values()],
        )[::-1]:
            try:
                return open_checked(self._workers, self.directory / name), damaged
            except DamagedCheckpointError as error:
                damaged[self.directory / name] = str(error)
        if damaged:
            raise DamagedCheckpointError(
                f"no checkpoint in {self.directory} is whole: {'; '.join(damaged.values())}. "
                "Restore one, or move them away to start from the beginning"
            )
        return None, damaged

    @staticmethod
    def _set_aside(damaged: dict[Path, str], used: Path) -> None:
        for path, fault in damaged.items():
            kept = store.set_aside(path, "damaged")
            warn(f"{fault}. Resuming from {used.name}; the damaged one is kept as {kept.name}")

    def _carry_on(self, manifest: dict[str, Any], overrides: Values) -> None:
        """Later checkpoints record the starting values in force: the stored run's, unless they were overridden."""
        for kind, owners in self._starting_values.items():
            for name, values in owners.items():
                stored = manifest["starting_values"].get(kind, {}).get(name, {})
                values.update({key: value for key, value in stored.items() if key not in overrides.get(name, {})})
        self._overrides = manifest["overrides"]
        for name, values in record(overrides).items():
            self._overrides.setdefault(name, {}).update(values)
