"""One run's claim on a directory, which holds while the run lives and lapses when it has died. It needs no lock.

A claim is a file that its holder keeps rewriting, and empties when it leaves. Its name has a number, one above that of
the claim before. Only the highest counts, so a holder that was taken for dead cannot get its claim back by writing.
"""

import contextlib
import errno
import itertools
import os
import re
import socket
import threading
import time
import weakref
import zlib
from pathlib import Path

from samestep.checkpoint.storage import Location
from samestep.reporting import warn
from samestep.workers.heartbeat import RUNNING, STOPPED, look_at

PREFIX = ".samestep-claim-"
_NAME = re.compile(rf"{re.escape(PREFIX)}(\d+)-([0-9a-f]{{8}})-(\d+)-(\d+)")
_BEAT_SECONDS = 2.0
# A run that is being restarted may find its predecessor still on the way out.
_PATIENCE_SECONDS = 2.0
_SUSPICION_SECONDS = 6.0
LAPSE_SECONDS = 60.0


class TakenOver(RuntimeError):
    """Another run holds the directory now."""


def _machine() -> str:
    """The same for processes that can see each other, until the machine is restarted."""
    try:
        place = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        place = socket.gethostname()
    return f"{zlib.crc32(place.encode()):08x}"


def _this_process() -> str:
    return f"{_machine()}-{os.getpid()}-{look_at(os.getpid()).started}"


def _claims(directory: Location) -> dict[str, tuple[int, str]]:
    """The number and the holder of each, by name, with the highest last."""
    matches = filter(None, map(_NAME.fullmatch, directory.names()))
    found = {match[0]: (int(match[1]), "-".join(match.groups()[1:])) for match in matches}
    return dict(sorted(found.items(), key=lambda pair: pair[1]))


def check(directory: Location, name: str) -> None:
    """Raise if the claim of this name has been taken over, as it may while its machine is frozen or cut off."""
    number, _, holder = name.removeprefix(PREFIX).partition("-")
    if any(other > int(number) and theirs != holder for other, theirs in _claims(directory).values()):
        raise TakenOver(f"another run has taken over {directory}, since this one seemed dead: stop this one")


def end(directory: Location, name: str) -> None:
    """Let the next run in without waiting. Any worker of the run may, once that is over."""
    with contextlib.suppress(OSError):
        (directory / name).write([], durable=False)


def _beat(directory: Location, name: str, released: threading.Event) -> None:
    beats = itertools.count(1)
    while not released.wait(_BEAT_SECONDS):
        with contextlib.suppress(OSError):
            (directory / name).write([b"%d" % next(beats)], durable=False)
    end(directory, name)


def _let_go(released: threading.Event, heart: threading.Thread, owner: int) -> None:
    if os.getpid() == owner:
        released.set()
        if heart is not threading.current_thread():
            heart.join(2 * _BEAT_SECONDS)


class Claim:
    """Holds `directory` for this process until `release`, or until the process or this object is gone."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self.name = self._acquire()
        released = threading.Event()
        heart = threading.Thread(None, _beat, "samestep-claim", (directory, self.name, released), daemon=True)
        heart.start()
        self.release = weakref.finalize(self, _let_go, released, heart, os.getpid())

    def _acquire(self) -> str:
        directory, earlier = self._directory, _claims(self._directory)
        highest = max((number for number, _ in earlier.values()), default=0)
        for name, (number, holder) in earlier.items():
            if number == highest and holder != _this_process():
                self._wait_out(directory / name, holder)
        own = f"{PREFIX}{highest + 1}-{_this_process()}"
        try:
            (directory / own).write([b"0"])
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk must not keep a run from loading.
                raise
            return own
        # Of two runs that start together, the one that looks last is sure to see the other.
        if any(number > highest and name != own for name, (number, _) in _claims(directory).items()):
            (directory / own).delete()
            raise self._in_use()
        for name in earlier:
            (directory / name).delete()
        return own

    def _wait_out(self, file: Location, holder: str) -> None:
        """Return once this claim has ended or lapsed, and raise at a sign of life."""
        machine, pid, born = holder.split("-")
        started, first_seen, has_said_so = time.monotonic(), None, False
        while True:
            try:
                seen = file.read()
            except FileNotFoundError:
                return
            waited, first_seen = time.monotonic() - started, first_seen or seen
            process = look_at(int(pid)) if machine == _machine() and os.name == "posix" else None
            if not seen or (process and (process.state not in (RUNNING, STOPPED) or process.started != int(born))):
                return
            # A process that runs is alive, even if a long call has kept its thread from beating.
            if waited > _PATIENCE_SECONDS and (seen != first_seen or (process and process.state == RUNNING)):
                raise self._in_use()
            if waited > LAPSE_SECONDS:
                warn(f"taking over {self._directory} from a run that has been silent for {LAPSE_SECONDS:.0f} s")
                return
            if waited > _SUSPICION_SECONDS and not has_said_so:
                has_said_so = True
                warn(f"{self._directory} is claimed by a run that seems dead: waiting up to {LAPSE_SECONDS:.0f} s")
            time.sleep(0.2)

    def _in_use(self) -> RuntimeError:
        return RuntimeError(f"another run is using {self._directory}: stop it, or give this run a directory of its own")
