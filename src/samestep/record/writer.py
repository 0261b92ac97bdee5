"""Writes a record. The main worker does so now and then, and any worker can do so for a last save."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from samestep.checkpoint import store
from samestep.checkpoint.storage import Location, new_token
from samestep.record import files
from samestep.record.files import BLOCK, DamagedRecord, Segment
from samestep.record.rows import Row, to_line
from samestep.reporting import warn


class Found(NamedTuple):
    """What a record held when a run came to go on from some step."""

    lines: dict[int, str]
    """The earlier steps of that step's block."""
    outdated: list[str]
    """The files that tell of that step or later ones, the latest first."""


def look(run: Location, step: int) -> Found:
    """It changes no step, so a script that only loads a run leaves its record as it is."""
    directory = run / files.DIRECTORY
    store.remove_partials(directory, "file")
    names = directory.names()
    segments, lines = files.segments_in(names), {}
    if (segment := files.counting(segments).get(step // BLOCK)) is not None and segment.first < step:
        data = (file := directory / segment.name).read()
        try:
            for row in files.rows_in(file, data, segment):
                if row["step"] < step:
                    lines[row["step"]] = to_line(row)
        except DamagedRecord as error:
            (copy := directory / f"{segment.name}.damaged-{new_token()}").write([data])
            warn(f"{error}. The record goes on without the rest of that file, which is kept as {copy.name}")
    starts = [files.start_name(start) for start in files.starts_in(names) if start >= step]
    return Found(lines, [each.name for each in reversed(segments) if each.last >= step] + starts)


class Writer:
    """Holds the steps that are not known to be stored. Any thread may call `write`."""

    def __init__(self, run: Location, first: int, found: Found) -> None:
        self.written = first
        """The steps before this one are stored."""
        self._directory, self._first = run / files.DIRECTORY, first
        self._lines, self._outdated = dict(found.lines), found.outdated
        self._settings: bytes | None = None
        self._lock = threading.Lock()

    def add(self, row: Row) -> None:
        self._lines[row["step"]] = to_line(row)

    def describe_start(self, settings: Mapping[str, Any]) -> None:
        self._settings = f"{json.dumps(settings)}\n".encode()

    def note_written(self, written: int) -> None:
        """Takes the main worker's word, and lets go of the blocks that are finished."""
        if written > self._first:
            self._outdated = []
        self.written = max(self.written, written)
        if self._lines and next(iter(self._lines)) // BLOCK < written // BLOCK:
            self._lines = {step: line for step, line in self._lines.items() if step // BLOCK >= written // BLOCK}

    def write(self, unfinished: Iterable[Row] = (), check_claim: Callable[[], None] = lambda: None) -> None:
        """Stores what it holds, and after that rows which may yet gain values from other workers."""
        provisional = {row["step"]: to_line(row) for row in unfinished}
        with self._lock:
            finished = self._lines.copy()
            lines = provisional | finished
            if max(lines, default=-1) < self.written:
                return
            check_claim()
            blocks = [list(steps) for _, steps in groupby(sorted(lines), lambda step: step // BLOCK)]
            new = {Segment(steps[0], steps[-1]): steps for steps in blocks if steps[-1] >= self.written}
            for segment, steps in new.items():
                (self._directory / segment.name).write(["".join(f"{lines[step]}\n" for step in steps).encode()])
            self._delete_replaced({segment.name for segment in new})
            if self._settings is not None:
                (self._directory / files.start_name(self._first)).write([self._settings])
            self._settings, self.written = None, max(self.written, max(finished, default=-1) + 1)

    def _delete_replaced(self, new: set[str]) -> None:
        for name in self._outdated:
            if name not in new:
                (self._directory / name).delete()
        self._outdated = []
        segments = files.segments_in(self._directory.names())
        for segment in set(segments) - set(files.counting(segments).values()):
            (self._directory / segment.name).delete()
