"""The files of a record, and reading them.

An object store cannot append, so steps are kept in blocks of a thousand, and a block's file is written anew as it
grows. Each version, a *segment*, is named for its first and last step. So a worker that knows fewer steps never writes
over one that knows more, and of a block's segments the one that reaches furthest counts.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from samestep.checkpoint import store
from samestep.checkpoint.storage import Location, Options, StrPath, location
from samestep.record.rows import Row, from_lines
from samestep.reporting import warn

DIRECTORY = "samestep-record"
BLOCK = 1000
_SEGMENT = re.compile(r"(\d{8,})-(\d{8,})\.jsonl")
_START = re.compile(r"start-(\d{8,})\.json")
_TIMES = re.compile(rb'"seconds":[^,]*,"samples_per_second":[^,}]*')
_READ_AHEAD = 8


class Segment(NamedTuple):
    first: int
    last: int

    @property
    def name(self) -> str:
        return f"{self.first:08d}-{self.last:08d}.jsonl"

    @property
    def block(self) -> int:
        return self.first // BLOCK


class DamagedRecord(ValueError):
    """A line of a record is not what samestep wrote."""


def segments_in(names: Iterable[str]) -> list[Segment]:
    """All of them, by block, with the one that counts last in each."""
    found = (Segment(int(match[1]), int(match[2])) for match in map(_SEGMENT.fullmatch, names) if match)
    return sorted(found, key=lambda each: (each.block, each.last, -each.first))


def counting(segments: Iterable[Segment]) -> dict[int, Segment]:
    return {each.block: each for each in segments}


def start_name(step: int) -> str:
    """The file that says with which settings the run was started, or resumed, at this step."""
    return f"start-{step:08d}.json"


def starts_in(names: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_START.fullmatch, names) if match)


def rows_in(file: Location, data: bytes, segment: Segment) -> Iterator[Row]:
    """A segment's steps. A last line that was cut short is left out."""
    lines, previous = _text(data).rstrip("\0").rstrip().split("\n"), segment.first - 1
    with suppress(ValueError):  # All at once is much faster, but cannot say which line is wrong.
        rows = from_lines(lines)
        if [row["step"] for row in rows] == list(range(segment.first, segment.last + 1)):
            yield from rows
            return
    for number, line in enumerate(lines, 1):
        try:
            if line.isspace() or not line:
                continue
            (row,) = from_lines([line])
            if not previous < row["step"] <= segment.last:
                raise ValueError(f"step {row['step']} is out of place")
        except ValueError as error:
            if number == len(lines) and isinstance(error, json.JSONDecodeError):
                return
            raise DamagedRecord(f"line {number} of {file} is damaged ({error}): mend or delete that line") from None
        previous = row["step"]
        yield row


def _text(data: bytes) -> str:
    """samestep writes ASCII. An editor or a shell on Windows may have saved it with a byte-order mark."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


class Record:
    """The record in a run's directory, opened for reading."""

    def __init__(self, run: Location) -> None:
        self.run = run.parent if run.name == DIRECTORY else run
        self._directory = self.run / DIRECTORY
        names = self._directory.names()
        self._segments, self.starts = list(counting(segments_in(names)).values()), starts_in(names)

    @property
    def steps(self) -> range:
        """From the first to the last that it names. Empty if there is no record."""
        return range(self._segments[0].first, self._segments[-1].last + 1) if self._segments else range(0)

    def require(self) -> "Record":
        """Raises if there is none, saying why."""
        if self.steps:
            return self
        if not self.run.exists():
            raise FileNotFoundError(f"{self.run} does not exist")
        if store.is_checkpoint(self.run):
            why = "it is one checkpoint. Give the directory that engine.checkpoint was given"
        elif store.newest(self.run) is not None:
            why = "its steps were taken by a samestep that kept none. Those after its next resume will be recorded"
        else:
            why = "give the directory that engine.checkpoint was given, once its run has taken a step"
        raise FileNotFoundError(f"{self.run} has no record of steps: {why}")

    def rows(self, first: int = 0) -> Iterator[Row]:
        """The steps from `first` on, a few files at a time. It warns of those that are missing."""
        segments, due = [each for each in self._segments if each.last >= first], max(first, self.steps.start)
        with ThreadPoolExecutor(_READ_AHEAD) as threads:
            for start in range(0, len(segments), _READ_AHEAD):
                for segment, data in threads.map(self._read, segments[start : start + _READ_AHEAD]):
                    for row in rows_in(self._directory / segment.name, data, segment):
                        if (step := row["step"]) >= due:
                            if step > due:
                                self._tell_of_hole(due, step)
                            due = step + 1
                            yield row
        self._tell_of_hole(due, self.steps.stop)

    def alike_until(self, other: "Record") -> int:
        """A step up to which both have all steps, with the same bytes but for the times. This parses nothing."""
        due = self.steps.start
        for own, theirs in zip(self._segments, other._segments, strict=False):
            one, two = (_TIMES.sub(b"", record._read(each)[1]) for record, each in ((self, own), (other, theirs)))
            if own != theirs or own.first != due or one != two or one.count(b"}\n") != own.last + 1 - due:
                break
            due = own.last + 1
        return due

    def settings_at(self, step: int) -> dict[str, Any]:
        """Those of the start that took this step. They only explain, so a missing or damaged file gives none."""
        if not (earlier := [start for start in self.starts if start <= step]):
            return {}
        try:
            settings = json.loads(_text((self._directory / start_name(earlier[-1])).read()))
        except (FileNotFoundError, ValueError, RecursionError):
            return {}
        return settings if isinstance(settings, dict) else {}

    def _read(self, segment: Segment) -> tuple[Segment, bytes]:
        while True:
            try:
                return segment, (self._directory / segment.name).read()
            except FileNotFoundError:  # The run is going on, and has replaced it.
                now = counting(segments_in(self._directory.names())).get(segment.block, segment)
                if now == segment:
                    return segment, b""
                segment = now

    def _tell_of_hole(self, first: int, stop: int) -> None:
        if first < stop:
            steps = f"step {first}" if stop == first + 1 else f"steps {first} to {stop - 1}"
            warn(f"the record of {self.run} lacks {steps}: a file was cut short or deleted, or the run skipped ahead")


def read_record(run: StrPath, *, storage_options: Options = None) -> list[Row]:
    """Every step that a run has taken, once and in order, as dicts. The run may still be going on.

    Args:
        run: the directory or URL that `Engine.checkpoint` was given.
        storage_options: as in `Engine.checkpoint`.
    """
    return list(Record(location(run, storage_options)).require().rows())
