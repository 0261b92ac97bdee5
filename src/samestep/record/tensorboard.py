"""The sink for TensorBoard, whose curves show each step once, whatever was killed."""

import contextlib
import importlib.util
import tempfile
import time
from itertools import takewhile
from pathlib import Path
from typing import Any

from samestep.checkpoint.storage import Local, Location
from samestep.record.files import Record
from samestep.record.rows import numbers_of

DIRECTORY = "tensorboard"
_MARK = ".samestep-steps"  # holds the number of steps that are sure to be in the event files
_FLUSH_SECONDS = 30.0


def check_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise ImportError(
            "engine.track('tensorboard') needs tensorboard: install it, or samestep's 'tensorboard' extra"
        )


class TensorBoard:
    """A kill loses the events that were not flushed, so each start takes those from the record."""

    def __init__(self, run: Location) -> None:
        self._run, self._directory = run, run / DIRECTORY
        self._writer: Any = None
        self._staging = None if isinstance(run, Local) else tempfile.TemporaryDirectory(prefix="samestep-events-")
        self._next: int | None = None
        self._flushed_at = time.monotonic()

    def __call__(self, step: int, values: dict[str, float]) -> None:
        if step != self._next:
            self._go_back(step)
        self._next = step + 1
        self._add(step, values)
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._flushed_at = time.monotonic()
        if self._next is None:
            return
        if self._writer is not None:
            self._writer.flush()
        if self._staging is not None:  # An object store cannot append, so each flush is a file of its own.
            self._close()
            for file in sorted(Path(self._staging.name).iterdir()):
                (self._directory / file.name).write([file.read_bytes()], durable=False)
                file.unlink()
        (self._directory / _MARK).write([b"%d" % self._next], durable=False)

    def _go_back(self, step: int) -> None:
        """Has TensorBoard forget the steps that may be torn or are to come again."""
        self._close()
        first, mark = 0, self._directory / _MARK
        with contextlib.suppress(FileNotFoundError, ValueError):
            first = min(int(mark.read()), step)
        mark.write([b"%d" % first])
        self._next = step  # Whatever fails below is not tried again at every step.
        self._open(purge_step=first)
        for row in takewhile(lambda row: row["step"] < step, Record(self._run).rows(first) if first < step else ()):
            self._add(row["step"], numbers_of(row))

    def _add(self, step: int, values: dict[str, float]) -> None:
        if self._writer is None:
            self._open(purge_step=None)
        for name, value in values.items():
            self._writer.add_scalar(name.encode(errors="backslashreplace").decode(), value, step)

    def _open(self, purge_step: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        directory = self._directory.address if self._staging is None else self._staging.name
        self._writer = SummaryWriter(directory, purge_step=purge_step, max_queue=1000)

    def _close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
