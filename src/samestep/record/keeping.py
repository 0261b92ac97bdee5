"""When a run's record is written: now and then in the background, before each checkpoint, and when a loop ends."""

import threading
import time
from collections.abc import Callable, Iterable

from samestep.checkpoint import Checkpointer, store
from samestep.checkpoint.claim import TakenOver
from samestep.checkpoint.run import on_main
from samestep.record.rows import Row
from samestep.record.writer import Writer, look
from samestep.reporting import warn
from samestep.workers import Workers

_EVERY_SECONDS = 10.0
_GRACE_SECONDS = 5.0  # for the write at a loop's end, which an outage must not hold up


class Keeping:
    """The record from one step on. All workers make one together, and hold its latest steps."""

    def __init__(
        self, checkpointer: Checkpointer, workers: Workers, first: int, unfinished: Callable[[], Iterable[Row]]
    ) -> None:
        """`unfinished` gives the rows that still lack the other workers' parts."""
        run = checkpointer.directory
        found, newest = on_main(workers, "engine.steps", lambda: (look(run, first), store.newest(run) or 0))
        self.writer = Writer(run, first, found)
        self._run, self._check_claim, self._unfinished = run, checkpointer.check_claim, unfinished
        # After `engine.load` of an earlier step, a crash would resume from the later one, whose record must stay.
        self._waits_for_checkpoint = newest > first
        self._thread: threading.Thread | None = None
        self._due, self._has_warned = 0.0, False

    def write_for_checkpoint(self) -> None:
        """From any thread of any worker, so that no checkpoint is ahead of the record."""
        self._waits_for_checkpoint = False
        self._write(with_unfinished=True)

    def write_if_due(self) -> None:
        if time.monotonic() >= self._due and not (self._thread and self._thread.is_alive()):
            self._start(with_unfinished=False)

    def write_at_end(self) -> None:
        self._start(with_unfinished=True)
        if self._thread is not None:
            self._thread.join(_GRACE_SECONDS)

    def _start(self, with_unfinished: bool) -> None:
        if not self._waits_for_checkpoint:
            self._due = time.monotonic() + _EVERY_SECONDS
            thread = threading.Thread(None, self._write, "samestep-record", (with_unfinished,), daemon=True)
            try:
                thread.start()
                self._thread = thread
            except RuntimeError:  # Python is exiting, and starts no more threads.
                self._write(with_unfinished)

    def _write(self, with_unfinished: bool) -> None:
        try:
            self.writer.write(self._unfinished() if with_unfinished else (), self._check_claim)
        except TakenOver:
            pass  # The record is another run's now, and this one's next save will raise.
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"could not write the record of {self._run}: {error}. Training goes on, and it is tried again")
