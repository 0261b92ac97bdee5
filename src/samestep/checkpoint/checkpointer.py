"""A run's checkpoints over time: resuming from the newest whole one, and saving in the background."""

import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from torch.optim.lr_scheduler import LRScheduler

from samestep.checkpoint import claim, ray_storage, store
from samestep.checkpoint.best import Best
from samestep.checkpoint.capture import capture, find_frozen
from samestep.checkpoint.foresight import foresee, note_start, shapes_in
from samestep.checkpoint.format import Reader
from samestep.checkpoint.in_place import shared_spans
from samestep.checkpoint.last_save import LastSave
from samestep.checkpoint.overrides import Values, by_owner, initial_values, record
from samestep.checkpoint.regions import DamagedFileError
from samestep.checkpoint.restore import open_checked, restore
from samestep.checkpoint.run import Run, checked_extra, on_main, plain_dicts, together
from samestep.checkpoint.schedulers import left_out, warning_for
from samestep.checkpoint.signals import StopRequest
from samestep.checkpoint.staging import Staging
from samestep.checkpoint.storage import PARTIAL_PREFIX, Local, Location, Options, StrPath, location, new_token
from samestep.checkpoint.writer import Destination, Write
from samestep.reporting import warn
from samestep.workers.devices import under_ray

T = TypeVar("T")

# How long an error waits for the write in flight before it is shown. The write goes on until the process exits.
_GRACE_SECONDS = 5.0


class Checkpointer:
    """Saves `run` and `extra` in `directory` every `every` (steps, or a time), and keeps the newest `keep` (None: all).

    Every worker builds one and makes the same calls on it, starting with `resume`. No worker decides anything from
    what it alone has seen of the disk or the clock: the main one looks and tells the others, or all report.
    """

    def __init__(
        self,
        run: Run,
        directory: StrPath,
        every: int | timedelta | None = None,
        keep: int | None = 3,
        extra: Mapping[str, Any] | None = None,
        options: Options = None,
        best: str | tuple[str, str] | None = None,
    ) -> None:
        if not (_is_count(every) or (isinstance(every, timedelta) and every > timedelta(0))):
            raise ValueError(f"every must be a whole number of at least 1, a positive timedelta or None, not {every!r}")
        if not _is_count(keep):
            raise ValueError(f"keep must be a whole number of at least 1, or None, not {keep!r}")
        self.best = None if best is None else Best(best, options)
        self._run, self._workers = run, run.workers
        self.directory = self._together(lambda: location(directory, options))
        self._every, self._keep, self._extra = every, keep, checked_extra(extra)
        find_frozen(run)
        # State that cannot be saved should fail now, not hours later at the first save.
        self._shapes = self._together(lambda: shapes_in(capture(run, self._extra)))
        self._unsaved_schedulers = left_out(run, self._extra)
        self._has_just_resumed = False
        run.shared_in_extra = shared_spans(plain_dicts(self._extra))
        self._starting_values = initial_values(run, self._extra)
        self._group = self._workers.new_host_group() if self._workers.world_size > 1 else None
        self._thread = futures.ThreadPoolExecutor(1, "samestep-checkpoint")
        self._staging = Staging()
        self._last_job: list[futures.Future[None]] = []  # Empty until the thread has used the staging memory.
        self._stop = StopRequest(announce=self._workers.is_main)
        self._saved: int | None = None
        self._saved_at = time.monotonic()
        self._is_reported = under_ray() and isinstance(self.directory, Local)  # Ray uploads only from a disk.
        self._header: dict[str, Any] = {"starting_values": self._starting_values, "overrides": {}}
        self.last_save = LastSave(run, self._extra, self.directory, self._header)
        # The rest is the main worker's alone.
        self._claim: claim.Claim | None = None
        self._left: list[int] | None = None
        self._newest: int | None = None
        self._has_failed = False

    @property
    def signal(self) -> int:
        """The signal that has asked this worker to stop, or 0."""
        return self._stop.signal

    def resume(self, overrides: Mapping[str, Any] | None = None) -> bool:
        """Claim the directory and load its newest whole checkpoint. False if it has none."""
        resolved = by_owner(overrides, self._run, self._extra)
        try:
            self._on_main(lambda: store.check_run_directory(self.directory))
            self._check_storage()
            self._on_main(self._take_claim)
            if self.best is not None:
                self.best.look(self._run, self.directory)
            reported = self._on_main(partial(ray_storage.fetch, self.directory)) if self._is_reported else None
            reader, damaged = self._newest_whole()
            if reader is None:
                self._run.extra = self._extra
                note_start(self._run, has_resumed=False)
                return False
            restore(self._run, reader, self._extra, resolved, self._starting_values)
            self._run.extra, self._has_just_resumed = self._extra, True
            note_start(self._run, has_resumed=True)
            self._on_main(lambda: self._set_aside(damaged, reader.directory))
        except BaseException:
            self.release()
            raise
        self._carry_on(reader.manifest, resolved)
        if reader.directory != self.directory:
            self._saved = int(reader.directory.name.removeprefix("step-"))
            if self._is_reported and reported != self._saved:
                upload = ray_storage.report(reader.directory.address, self._saved, self._workers.is_main, lambda: None)
                self._run.writes.append(upload)
        return True

    def claim(self) -> None:
        """Take the directory for a loop. All workers call this together."""
        self.last_save.begin(*on_main(self._workers, "engine.steps", lambda: (self._take_claim(), new_token())))
        if self._has_just_resumed:
            self._has_just_resumed = False
            # One that has moved was built for this step, with `last_epoch`.
            self._warn_of([each for each in left_out(self._run, self._extra) if each.last_epoch <= 0])

    def check_claim(self) -> None:
        """Raise if another run has taken the directory over."""
        if (held := self._claim) is not None:
            claim.check(self.directory, held.name)

    def release(self) -> None:
        """Let go of the directory unless a write is in flight, so that a process which lives on does not hold it."""
        if self._claim is not None and all(future.done() for future in self._run.writes):
            with contextlib.suppress(OSError):
                self._left = None if self._has_failed else store.named_steps(self.directory)
            self._claim.release()
            self._claim = None

    def give_up(self) -> None:
        """Leave a loop, however it ended. It sends no message and does not raise."""
        futures.wait(self._run.writes, timeout=_GRACE_SECONDS)
        self.stop_listening()
        self.last_save.end()
        self.release()

    def listen(self) -> None:
        """From now on, SIGTERM and Ctrl-C only set `signal`."""
        self._stop.listen()

    def stop_listening(self) -> int:
        """Give the signals back to the script. Returns `signal`, and forgets it."""
        return self._stop.stop_listening()

    def is_due(self, steps_done: int) -> bool:
        """Whether this worker asks for a save once this many steps are done. Only the main one looks at the clock."""
        if isinstance(self._every, timedelta):
            return self._workers.is_main and time.monotonic() - self._saved_at >= self._every.total_seconds()
        return self._every is not None and steps_done % self._every == 0

    def after_step(self, steps_done: int, saves: bool) -> None:
        """Raise the error of a write that has failed, and save if any worker asked. All call this together."""
        self._saved = None
        if saves:
            self.save(steps_done)
        elif self._run.writes:
            self._look_at_write()
        elif self._every is not None and not self._last_job:
            # The optimizers have state by now. Parts and extra are left out, since asking for theirs may be collective.
            tensors = capture(replace(self._run, parts={}), {}).to_write()
            # If this fails, the save tries again, and all workers hear of it then.
            self._last_job = [self._thread.submit(self._staging.reserve, tensors)]

    def save(self, steps_done: int) -> None:
        """Copy the state now and write it in the background, unless this step is saved already."""
        if steps_done == self._saved:
            return
        self.wait()
        futures.wait(self._last_job)

        def stage() -> Write:
            snapshot = capture(self._run, self._extra, between_steps=True)
            foresee(self._run, self._extra, snapshot, self._shapes)
            if self._unsaved_schedulers:  # The loop may have put their state in one of its dicts by now.
                moved = [each for each in self._unsaved_schedulers if each.last_epoch > 0]
                if moved:
                    self._warn_of([each for each in left_out(self._run, self._extra) if each in moved])
            return Write(self._run, snapshot, self._staging, {"step": steps_done, **self._header})

        find_frozen(self._run)
        write = together(self._workers, "saving a checkpoint", stage)
        # A new one each time: if this step was saved before, those files must stay until the new ones are whole.
        token = self._workers.broadcast("saving a checkpoint", new_token())
        destination = Destination(self.directory / store.step_name(steps_done), token)
        commit = partial(self._commit, destination, steps_done)
        written = self._thread.submit(write.finish, destination, self._group, commit)
        self._run.writes.append(written)
        self._saved, self._saved_at, self._last_job = steps_done, time.monotonic(), [written]
        self.last_save.note_write(written)
        if self._is_reported:
            upload = ray_storage.report(destination.path.address, steps_done, self._workers.is_main, written.result)
            self._run.writes.append(upload)

    def wait(self) -> None:
        """Block until the write in flight is whole, and raise its error if it failed."""
        futures.wait(self._run.writes)
        pending, self._run.writes = self._run.writes, []
        for future in pending:
            if (error := future.exception()) is not None:
                self._saved, self._has_failed = None, True
                raise error

    def _together(self, action: Callable[[], T]) -> T:
        return together(self._workers, "engine.checkpoint", action)

    def _on_main(self, action: Callable[[], T]) -> T:
        return on_main(self._workers, "engine.checkpoint", action)

    def _warn_of(self, schedulers: list[LRScheduler]) -> None:
        self._unsaved_schedulers = []
        if schedulers and self._workers.is_main:
            warn(warning_for(schedulers, "engine.checkpoint"))

    def _look_at_write(self) -> None:
        """Take the outcome of the write in flight if there is one. All workers do so after the same step."""
        done = [future for future in self._run.writes if future.done()]
        own = (len(done) == len(self._run.writes), any(future.exception() for future in done))
        reports = self._workers.exchange("writing a checkpoint", own)
        if all(finished for finished, _ in reports) or any(failed for _, failed in reports):
            self.wait()

    def _commit(self, destination: Destination, step: int, manifest: dict[str, Any]) -> None:
        """On the main worker's writing thread: publish a checkpoint, and clear away those that it supersedes."""
        self._run.write_record()
        self.check_claim()
        destination.publish(manifest, read_back=self._newest is None)
        self.check_claim()  # This machine may have been frozen in between.
        if self._newest is None or self._newest > step:
            store.abandon_after(self.directory, step)
        self._newest = step
        if self._keep is not None:
            store.prune(self.directory, step, self._keep)

    def _take_claim(self) -> str:
        if self._claim is None:
            taken = claim.Claim(self.directory)
            if self._left is not None and self._left != store.named_steps(self.directory):
                taken.release()
                raise RuntimeError(f"another run has changed {self.directory} since this one's last step: start again")
            self._claim, self._has_failed = taken, False
            if self._left is None:
                store.clean_up(self.directory)
        return self._claim.name

    def _check_storage(self) -> None:
        """Refuse a directory that some worker does not see, or on which the first save would fail."""
        probe = self.directory / f"{PARTIAL_PREFIX}probe-{self._workers.broadcast('engine.checkpoint', new_token())}"

        def look() -> None:
            if not store.becomes_visible(probe):
                raise RuntimeError(
                    f"worker {self._workers.rank} does not see the main worker's checkpoint directory at "
                    f"{self.directory}: give all workers one directory on a shared disk, or a URL"
                )

        if self._on_main(lambda: store.try_out(probe)):
            try:
                self._together(look)
            finally:
                if self._workers.is_main:
                    probe.delete()

    def _newest_whole(self) -> tuple[Reader | None, dict[Location, str]]:
        """The newest checkpoint that passes its checks, and what is wrong with each newer one."""
        damaged: dict[Location, str] = {}
        if self._on_main(partial(store.is_ahead, self.directory, self._run.steps_done)):
            return open_checked(self._workers, self.directory), damaged
        step = None
        while (step := self._on_main(partial(store.newest, self.directory, step))) is not None:
            path = self.directory / store.step_name(step)
            try:
                return open_checked(self._workers, path), damaged
            except DamagedFileError as error:
                damaged[path] = str(error)
        if damaged:
            raise DamagedFileError(
                f"no checkpoint in {self.directory} is whole: {'; '.join(damaged.values())}. "
                "Restore one, or move them away to start from the beginning"
            )
        return None, damaged

    @staticmethod
    def _set_aside(damaged: dict[Location, str], used: Location) -> None:
        for path, fault in damaged.items():
            kept = store.set_aside(path, "damaged")
            warn(f"{fault}. Resuming from {used.name}; the damaged one is kept as {kept.name}")

    def _carry_on(self, manifest: dict[str, Any], overrides: Values) -> None:
        """Later checkpoints record the starting values in force: the stored run's, unless they were overridden."""
        for kind, owners in self._starting_values.items():
            for name, values in owners.items():
                stored = manifest["starting_values"].get(kind, {}).get(name, {})
                values.update({key: value for key, value in stored.items() if key not in overrides.get(name, {})})
        recorded = self._header["overrides"] = manifest["overrides"]
        for name, values in record(overrides).items():
            recorded.setdefault(name, {}).update(values)


def _is_count(value: Any) -> bool:
    return value is None or (isinstance(value, int) and not isinstance(value, bool) and value >= 1)
