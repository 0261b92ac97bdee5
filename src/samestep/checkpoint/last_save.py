"""When a worker is lost, those that hold the whole state between them save the last step that all had finished.

They can no longer talk, and none knows who else is left. So they agree through files in the checkpoint's directory: the
first to offer a shard writes it and leaves a report, and whoever finds a report for every shard writes the manifest.
"""

import contextlib
import json
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from samestep.checkpoint import claim, store
from samestep.checkpoint.per_worker import PerWorker
from samestep.checkpoint.run import Run
from samestep.checkpoint.staging import Staging
from samestep.checkpoint.still import Declined, Still
from samestep.checkpoint.storage import PARTIAL_PREFIX, Location
from samestep.checkpoint.writer import Destination, Write
from samestep.reporting import listing, warn
from samestep.workers import Workers, losses

# A run gives up its last save if keeping a step takes longer than both of these, this many times in a row.
MOST_SECONDS, MOST_SHARE, MOST_TIMES = 0.01, 0.02, 8
_OFFER_PATIENCE_SECONDS = 3.0


class Likeness(NamedTuple):
    """What a worker says of its `extra` in a step's closing message."""

    digest: int | None
    problem: str = ""
    """Why it wants all to stop keeping steps. They stop together, since a `state_dict` may be collective."""


class _Finished(NamedTuple):
    step: int
    still: Still
    has_mains_extra: bool
    on_device: "torch.cuda.Event | None"


class LastSave:
    """Keeps each finished step. It is called, from any thread, when a worker is lost."""

    def __init__(self, run: Run, extra: Mapping[str, Any], directory: Location, header: Mapping[str, Any]) -> None:
        self._is_in_loop = self.has_lost_worker = False
        self._run, self._extra, self._directory, self._header = run, extra, directory, header
        self._claim = self._token = ""
        self._coming: Still | None = None
        self._finished: _Finished | str | None = None  # or why the latest step was not kept
        self._write: Future[None] | None = None
        self._problem = self._agreed_problem = ""
        self._cost, self._times_costly, self._step_began = 0.0, 0, time.monotonic()
        self._lock = threading.Lock()

    def begin(self, claim_name: str, token: str) -> None:
        """A loop starts. `token` is the same on all workers."""
        self._claim, self._token, self._is_in_loop = claim_name, token, True
        losses.listeners.add(self)

    def end(self) -> None:
        """The loop is over. If an error has ended it, that may yet turn out to be the loss of a worker."""
        self._is_in_loop = False
        if self._is_saved():
            self._finished = None

    def step_ends(self) -> Likeness | None:
        """Just before the closing message, which is to carry the result."""
        self._coming, started = None, time.thread_time()
        if self._run.workers.world_size == 1 or self._obstacle():
            return None
        earlier = self._finished.still if isinstance(self._finished, _Finished) else None
        still, digest = Still(self._run, self._extra, earlier), None
        with self._noting_problems():
            digest, self._coming = still.keep_extra(), still
        self._cost = time.thread_time() - started
        return Likeness(digest, self._problem)

    def step_has_ended(self, step: int, everyone: Sequence[Likeness | None]) -> None:
        workers, started = self._run.workers, time.thread_time()
        if problem := next((each.problem for each in everyone if each and each.problem), ""):
            self._agreed_problem = problem
            if workers.is_main:
                warn(f"if a worker dies, this run will go back to its latest checkpoint, since {problem}")
        finished: _Finished | str = self._obstacle() or self._problem or "not all workers could keep it"
        mains, own = everyone[0], everyone[workers.rank]
        if self._coming is not None and all(everyone) and mains and not problem:
            with self._noting_problems():
                self._coming.keep_run()
                event = (
                    torch.cuda.current_stream(workers.device).record_event() if workers.device.type == "cuda" else None
                )
                is_alike = workers.is_main or (own == mains and mains.digest is not None)
                finished = _Finished(step, self._coming, is_alike, event)
            self._note_cost(self._cost + time.thread_time() - started)
        self._coming, self._write, self._finished = None, None, finished if workers.world_size > 1 else None

    def note_write(self, write: "Future[None]") -> None:
        """The latest step is being saved in the ordinary way."""
        self._write = write

    def __call__(self, is_leaving: bool) -> None:
        """Save what can be saved, and say what came of it. If this worker is not leaving, the run is left untouched."""
        self.has_lost_worker |= is_leaving
        with self._lock:
            if self._finished is not None and (is_leaving or self._is_in_loop) and not self._is_saved():
                finished, self._finished = self._finished, None
                try:
                    outcome = self._save(finished)
                except Exception as error:
                    reason = error if isinstance(error, Declined) else f"it failed with {type(error).__name__}: {error}"
                    outcome = f"makes no last save, since {reason}"
                print(f"samestep: worker {self._run.workers.rank} {outcome}", file=sys.stderr, flush=True)
            if is_leaving and self._is_in_loop:  # Or the restart would have to wait for a dead holder's claim to lapse.
                claim.end(self._directory, self._claim)

    def _is_saved(self) -> bool:
        return self._write is not None and self._write.done() and self._write.exception() is None

    def _obstacle(self) -> str:
        run = self._run
        if run.rows or run.shards == run.workers.world_size or not run.replicated:
            return "each worker holds state that no other does"
        own = [name for name, item in self._extra.items() if isinstance(item, PerWorker)]
        if own := own + [name for name, part in run.parts.items() if part.per_worker]:
            return f"each worker has its own state of {listing(own)}"
        if run.updates_begun() is None:
            return "combined_accum changes the optimizer's state in every backward pass"
        return self._agreed_problem

    @contextlib.contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._problem = f"keeping a step's state raised {error!r}"

    def _note_cost(self, cost: float) -> None:
        began, self._step_began = self._step_began, time.monotonic()
        is_costly = cost > max(MOST_SECONDS, MOST_SHARE * (self._step_began - began))
        self._times_costly = self._times_costly + 1 if is_costly else 0
        if self._times_costly == MOST_TIMES:
            self._problem = (
                f"keeping each step's state for a last save takes {cost * 1000:.0f} ms: keep less in extra, or make "
                "its state_dict methods quicker"
            )

    def _save(self, finished: "_Finished | str") -> str:
        if isinstance(finished, str):
            raise Declined(finished)
        workers, shards = self._run.workers, self._run.shards
        shard, path = workers.rank % shards, self._directory / store.step_name(finished.step)
        if shard == 0 and not finished.has_mains_extra:
            raise Declined("its extra is not known to be the main worker's, which is the one that checkpoints hold")
        if finished.on_device is not None and not finished.on_device.query():
            raise Declined(f"its GPU has not finished step {finished.step}")
        # The script's stream may be held up by a collective that will never end.
        with torch.cuda.stream(None if finished.on_device is None else torch.cuda.Stream(workers.device)):
            finished.still.check()
            claim.check(self._directory, self._claim)
            destination = Destination(path)
            if not self._offer(destination, shard):
                return f"leaves the last save, of step {finished.step}, to another worker"
            run, snapshot = finished.still.snapshot(Workers(shard, 0, shards, workers.devices))
            write = Write(run, snapshot, Staging(), {"step": finished.step, **self._header})
            finished.still.check()  # The script's thread may have gone on meanwhile.
        self._note(destination, "report", shard).write([json.dumps(write.write_file(destination)).encode()])
        reports = self._found(path, "report")
        if len(reports) < shards:
            return self._without_other_shards(path)
        manifest = write.manifest(destination, [json.loads(reports[each][0][1].read()) for each in range(shards)])
        claim.check(self._directory, self._claim)
        self._run.write_record()
        destination.publish(manifest, read_back=False)
        store.abandon_after(self._directory, finished.step)
        return f"has made a last save, of step {finished.step}, in {path}"

    def _offer(self, destination: Destination, shard: int) -> bool:
        """Whether this worker is to write its shard. Of those that offer one, the lowest in rank always does."""
        if shard in self._found(destination.path, "offer"):
            return False
        store.check_destination(destination.path)
        self._note(destination, "offer", shard).write([])
        return self._found(destination.path, "offer")[shard][0][0] == self._run.workers.rank

    def _without_other_shards(self, path: Location) -> str:
        deadline, shards = time.monotonic() + _OFFER_PATIENCE_SECONDS, set(range(self._run.shards))
        while missing := sorted(shards - self._found(path, "offer").keys()):
            if time.monotonic() > deadline:
                raise Declined(
                    f"no worker has offered shard {listing(missing)} of {path.name} so far: its holders are dead, "
                    "at another step, or have said why"
                )
            time.sleep(0.1)
        return f"has written its shard of the last save, in {path}"

    def _note(self, destination: Destination, kind: str, shard: int) -> Location:
        """Until the next start clears it away, it also marks this worker's data file as that of a save under way."""
        name = f"{PARTIAL_PREFIX}last-{self._token}-{kind}-{shard}-{self._run.workers.rank}-{destination.token}"
        return destination.path / name

    def _found(self, path: Location, kind: str) -> dict[int, list[tuple[int, Location]]]:
        """By shard, the ranks that have left a note of this kind, in order, each with its note."""
        pattern = re.compile(rf"{re.escape(PARTIAL_PREFIX)}last-{self._token}-{kind}-(\d+)-(\d+)-\w+")
        found: dict[int, list[tuple[int, Location]]] = {}
        for match in sorted(filter(None, map(pattern.fullmatch, path.names())), key=lambda match: int(match[2])):
            found.setdefault(int(match[1]), []).append((int(match[2]), path / match[0]))
        return found
