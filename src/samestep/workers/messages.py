"""What workers tell each other. Every message names the call that sent it, so two calls never read each other's."""

import os
import pickle
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from samestep.reporting import workers_named
from samestep.workers import losses

T = TypeVar("T")

# Every message starts with a frame of this size, whatever its call: gloo aborts the process if sizes differ.
FRAME_BYTES = 1024
_HEAD = struct.Struct("<BQ?")  # the lengths of the call's name and of the pickled value; whether the sender waits


class DifferentCalls(RuntimeError):
    """Workers that should be making one call are at different ones."""

    calls: Sequence[str] = ()
    """Each worker's."""
    waiting: Sequence[bool] = ()
    """For each worker, whether it stopped there to hear from the others."""


class Message(Generic[T]):
    """A value on its way from each worker to all. Making one sends it, and `read` waits for the others'."""

    def __init__(self, group: "dist.ProcessGroup", call: str, value: T, *, waits: bool = True) -> None:
        name, pickled = call.encode()[:255], pickle.dumps(value)
        self._group = group
        self._own = _HEAD.pack(len(name), len(pickled), waits) + name + pickled
        self._frames, self._work = _start_gather(group, self._own[:FRAME_BYTES], FRAME_BYTES)

    def read(self) -> list[T]:
        """Every worker's value, by rank. All raise `DifferentCalls` if they are not at the same call."""
        wait(self._work)
        received = [frame.tobytes() for frame in self._frames.numpy()]
        heads = [_HEAD.unpack_from(frame) for frame in received]
        calls = [frame[_HEAD.size : _HEAD.size + frame[0]].decode(errors="replace") for frame in received]
        if len(set(calls)) > 1:
            error = DifferentCalls(_describe(calls))
            error.calls, error.waiting = calls, [waits for _, _, waits in heads]
            raise error
        longest = max(_HEAD.size + name + value for name, value, _ in heads)
        if longest > FRAME_BYTES:
            rests, work = _start_gather(self._group, self._own[FRAME_BYTES:], longest - FRAME_BYTES)
            wait(work)
            received = [frame + rest.tobytes() for frame, rest in zip(received, rests.numpy(), strict=True)]
        return [pickle.loads(each[_HEAD.size + each[0] :]) for each in received]  # pickle ignores the padding


def _describe(calls: list[str]) -> str:
    ranks = defaultdict(list)
    for rank, call in enumerate(calls):
        ranks[call].append(rank)
    places = "; ".join(f"{workers_named(at)} at {call}" for call, at in ranks.items())
    return (
        f"the workers are at different calls: {places}. All must make the same engine calls in the same order, so "
        "take such a call out of any branch that only some run, such as `if engine.is_main`"
    )


def wait(work: Any) -> None:
    """Waits for a collective. A failure here is nearly always the echo of another worker's, and says so."""
    losses.waiting.append(since := time.monotonic())
    try:
        work.wait()
    except RuntimeError as error:
        raise losses.lost(error) from None
    finally:
        losses.waiting.remove(since)
        losses.waits_ended += 1


@contextmanager
def threads_that_take_turns() -> Iterator[None]:
    """Threads that start in this block do not preempt others when they wake up.

    gloo's would interrupt the holder of a lock and then spin on it, which triples a message's time on busy cores.
    """
    is_changed = False
    with suppress(AttributeError, OSError):  # Only Linux has this, and a sandbox may forbid it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _start_gather(group: "dist.ProcessGroup", own: bytes, size: int) -> tuple[torch.Tensor, Any]:
    """Each worker sends straight to every other. gloo's all-gather would pass it round a ring, one hop at a time."""
    # gloo writes from a thread of its own, which cannot change a tensor that was made in inference mode.
    with torch.inference_mode(False):
        copies = bytearray(own.ljust(size, b"\0")) * group.size()
        sent = torch.frombuffer(copies, dtype=torch.uint8).view(-1, size)
        rows = torch.empty_like(sent)
        return rows, dist.all_to_all_single(rows, sent, group=group, async_op=True)
