"""A thread that watches the other workers through torch's store: it names the late ones, and gives up on the dead."""

import atexit
import contextlib
import json
import math
import os
import subprocess
import sys
import threading
import time
import traceback
import uuid
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import torch
import torch.distributed as dist

from samestep.reporting import warn
from samestep.workers import heartbeat, losses
from samestep.workers.group import Workers
from samestep.workers.heartbeat import ANSWER_SECONDS, RUNNING, TICK_SECONDS, StoreClient
from samestep.workers.lateness import EXITED, Seen, Sign, Status, failures, in_words, slow

_SILENCE_SECONDS = 3 * TICK_SECONDS  # Less may be a beat that came late.
# A survivor that is on its way out may wait for its save, and so for a worker that in turn waits for it.
STRANDED_SECONDS = 10.0
_LIBRARIES = tuple(f"{Path(file).parents[up]}{os.sep}" for file, up in ((__file__, 1), (torch.__file__, 0)))


@dataclass(frozen=True)
class Patience:
    """The engine's `warn_after` and `dead_after`."""

    warn_after: float | None
    dead_after: float | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= _SILENCE_SECONDS
            ):
                raise ValueError(
                    f"{name}={value!r} must be a number of seconds, at least {_SILENCE_SECONDS:g}, or None"
                )


def keep_watch(workers: Workers, patience: Patience) -> None:
    """Starts this process's watch, or gives a new engine's patience to the one it has. All workers call it together."""
    watch = losses.witness
    if isinstance(watch, Watch) and watch.workers is workers:
        watch.patience = patience
        return
    if isinstance(watch, Watch):
        watch.close()
    losses.witness = None
    if workers.world_size == 1 or workers.world is None:
        return
    store = workers.world.get_group_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore) and os.name == "posix":
        prefix = f"samestep/watch/{workers.broadcast('Engine()', uuid.uuid4().hex)}"
        if not (problem := max(workers.exchange("Engine()", _first_signs(store, prefix, workers.rank)))):
            losses.witness = Watch(workers, patience, StoreClient(store.host, store.port), prefix)
            return
        warn(f"late workers will not be named, since {problem}")
    if patience.dead_after is not None:
        raise ValueError(
            "dead_after needs heartbeats, which go through torch's TCPStore on Linux or macOS: start the workers "
            "with torchrun, Ray or samestep.launch, or leave it out"
        )


def _first_signs(store: "dist.TCPStore", prefix: str, rank: int) -> str:
    """Makes this worker's keys with torch's client, and says what is wrong if ours does not read them."""
    values = {f"{prefix}/alarm": "0", f"{prefix}/beat/{rank}": RUNNING, f"{prefix}/status/{rank}": json.dumps(Status())}
    for key, value in values.items():
        store.set(key, value)
    client = StoreClient(store.host, store.port, timeout=30)
    try:
        return "" if client.exchange({}, list(values)) == list(values.values()) else "torch's store has changed"
    except (OSError, ValueError) as error:
        return f"worker {rank} cannot read torch's store ({error!r})"
    finally:
        client.close()


class Watch:
    """At each tick it sets one key and reads one. It reads everyone's only while the run is stalled."""

    def __init__(self, workers: Workers, patience: Patience, store: StoreClient, prefix: str) -> None:
        self.workers, self.patience = workers, patience
        self._store, self._prefix, self._pid, self._script = store, prefix, os.getpid(), threading.get_ident()
        self._status, self._left = Status(), ""
        self._seen: list[Seen] = []
        self._store_out, self._store_has_gone = 0.0, False
        self._is_alarmed = self._is_closed = False
        self._cause, self._has_cause, self._wake = "", threading.Event(), threading.Event()
        self._reported, self._looked, self._failed_at = 0.0, time.monotonic(), math.inf
        arguments = (*store.address, f"{prefix}/beat/{workers.rank}", f"{prefix}/alarm", self._pid)
        # In a session of its own, it goes on when the worker's process group is stopped or killed.
        self._helper = subprocess.Popen(
            [sys.executable, "-I", "-S", heartbeat.__file__, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._thread = threading.Thread(target=self._run, name="samestep-watch", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def leave(self, how: str) -> None:
        self._left = self._left or how
        self._wake.set()

    def cause(self) -> str:
        if not self._has_cause.wait(2 * _SILENCE_SECONDS):
            self._cause = in_words(late) if (late := self._late()) else ""
            self._has_cause.set()
        return self._cause

    def close(self) -> None:
        if os.getpid() != self._pid or self._is_closed:
            return
        if self._left and self.workers.is_main and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            time.sleep(2 * TICK_SECONDS)  # The store ends with this process, and the others are yet to read why.
        self._is_closed = True
        self.leave(EXITED)
        self._thread.join(TICK_SECONDS)
        self._helper.kill()
        self._helper.communicate()

    def _run(self) -> None:
        waits = -1
        while True:
            # Reading everyone's keys is work for the store, which grows with the square of their number.
            self._wake.wait(max(TICK_SECONDS / 2, self.workers.world_size / 100) if self._seen else TICK_SECONDS)
            self._wake.clear()
            is_last, is_stalled, waits = self._is_closed, waits == losses.waits_ended, losses.waits_ended
            self._look(at_everyone=is_stalled or self._is_alarmed or self._left == losses.LOST)
            if not is_stalled:  # A run that goes on does not depend on the store: only the latest look counts.
                self._store_out = min(self._store_out, ANSWER_SECONDS) if waits == losses.waits_ended else 0.0
            if is_last:
                return self._store.close()
            self._act()

    def _look(self, at_everyone: bool) -> None:
        prefix, ranks = self._prefix, range(self.workers.world_size if at_everyone else 0)
        self._status = Status(self._status.tick + 1, bool(losses.waiting), self._where(), self._left)
        own = {f"{prefix}/status/{self.workers.rank}": json.dumps(self._status)}
        own |= {f"{prefix}/alarm": "1"} if self._left and not self._is_closed else {}
        keys = [f"{prefix}/{kind}/{rank}" for rank in ranks for kind in ("beat", "status")]
        try:
            alarm, *values = self._store.exchange(own, [f"{prefix}/alarm", *keys])
        except OSError as error:
            self._store_has_gone = isinstance(error, ConnectionRefusedError)
            self._store_out += self._seconds_passed()
            return
        signs = [
            Sign(beat, Status(*json.loads(status))) for beat, status in zip(values[::2], values[1::2], strict=True)
        ]
        known, seconds = self._seen if signs else [], self._seconds_passed()
        self._seen = [each.then(sign, seconds) for each, sign in zip(known, signs, strict=False)] or list(
            map(Seen, signs)
        )
        self._store_out, self._store_has_gone = 0.0, False
        if alarm == "1":
            self._raise_alarm()

    def _seconds_passed(self) -> float:
        """Time in which this thread did not run counts against no one: the whole job may have been suspended."""
        before, self._looked = self._looked, time.monotonic()
        return min(self._looked - before, 2 * ANSWER_SECONDS + self.workers.world_size / 100)

    def _raise_alarm(self) -> None:
        """This worker may be waiting for another survivor, and would hear of the loss only once that has left."""
        if not self._is_alarmed:
            self._is_alarmed = True
            self._wake.set()
            if not self._left:  # Not on this thread, which the others would then take for silent.
                with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                    threading.Thread(target=losses.tell_listeners, kwargs={"is_leaving": False}).start()

    def _act(self) -> None:
        if self._store_has_gone:
            self._raise_alarm()
        if (self._is_alarmed or self._left) and not self._has_cause.is_set() and (found := self._failures()):
            self._cause = in_words(found)
            self._has_cause.set()
        if self._left:
            return
        waited = time.monotonic() - min(losses.waiting, default=math.inf)
        if any(each.has_failed for each in self._seen):
            self._failed_at = min(self._failed_at, time.monotonic())
        if min(waited, time.monotonic() - self._failed_at) >= STRANDED_SECONDS:
            self._give_up(f"since it is still waiting after the loss of {self._cause or 'another worker'}")
        # A worker that has finished, and the store with it, may leave long before this one does.
        outs = [each.out for each in self._seen if waited > 0 or not each.has_ended]
        out = max([*outs, self._store_out if waited > 0 or not self._store_has_gone else 0.0])
        warn_after, dead_after = self.patience.warn_after, self.patience.dead_after
        if dead_after is not None and out >= dead_after:
            self._give_up(f"after {out:.0f} s, on {in_words(self._failures())}")
        late_for = max(waited, out)
        if warn_after is None or late_for < warn_after:
            self._reported = 0.0
        elif late_for >= 2 * self._reported and self._speaks():
            self._reported, late = late_for, self._late()
            whom = in_words(late) if late else f"the others at {self._status.where}, and they are all waiting too"
            _say(f"worker {self.workers.rank} has waited {late_for:.0f} s for {whom}")

    def _failures(self) -> dict[int, str]:
        found = failures(self._seen, _SILENCE_SECONDS)
        found.pop(self.workers.rank, None)
        if not found and (self._store_has_gone or self._store_out >= _SILENCE_SECONDS):
            store = "the store at {}:{}".format(*self._store.address)
            if self._store_has_gone:
                return {0: f"ended, or its launcher has: {store} has closed"}
            return {0: f"its machine is frozen or unreachable, or this one is cut off: {store} does not answer"}
        return found

    def _late(self) -> dict[int, str]:
        late = {} if self._store_out else slow(self._seen, _SILENCE_SECONDS)
        late.pop(self.workers.rank, None)
        return late | self._failures()

    def _speaks(self) -> bool:
        """On each machine the first of the waiting workers does, once it can tell a slow one from a silent one."""
        if 0 < max([self._store_out, *(each.out for each in self._seen)]) < _SILENCE_SECONDS:
            return False
        before = self._seen[max(self.workers.rank - self.workers.local_rank, 0) : self.workers.rank]
        return not any(each.sign.status.is_waiting and each.mute < _SILENCE_SECONDS for each in before)

    def _give_up(self, why: str) -> None:
        _say(f"worker {self.workers.rank} gives up, {why}")
        self._left = losses.LOST
        losses.tell_listeners(is_leaving=True)
        self._look(at_everyone=False)
        sys.stdout.flush()
        os._exit(1)  # The script's thread is inside a collective, from which nothing brings it back.

    def _where(self) -> str:
        """The innermost line that is neither ours nor torch's."""
        for frame, line in traceback.walk_stack(top) if (top := sys._current_frames().get(self._script)) else ():
            if not (file := frame.f_code.co_filename).startswith(_LIBRARIES) and not file.endswith("contextlib.py"):
                return f"{file}:{line} in {frame.f_code.co_name}"
        return ""


def _say(message: str) -> None:
    print(f"samestep: {message}", file=sys.stderr, flush=True)
