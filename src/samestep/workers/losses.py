"""What a worker does when it loses another: has the last save made, and says in one line whose failure it was."""

import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Protocol

_BROKEN_CONNECTION = re.compile(r"gloo/transport|Connection (closed|reset) by peer|ncclRemoteError")
_ORIGIN = "(raised on worker "
_UNKNOWN = "one of them failed (its error is the cause), was killed, or did not make the same engine calls in time"
LOST = "lost"


class LostWorker(RuntimeError):
    """This worker cannot go on, because another has not."""


class Witness(Protocol):
    """Knows of the other workers by some other way than collectives."""

    def leave(self, how: str) -> None:
        """Tells the others why this worker is leaving: `LOST`, or what it has done."""

    def cause(self) -> str:
        """Who was lost and how, or "" if that cannot be found out in a few seconds."""


witness: Witness | None = None
listeners: "weakref.WeakSet[Callable[[bool], None]]" = weakref.WeakSet()
"""Called when a worker is lost, with whether this one is leaving for that reason."""
waiting: list[float] = []
"""Since when this worker has been waiting, for each collective that it is waiting for."""
waits_ended = 0
_rank: int | None = None


def tell_listeners(*, is_leaving: bool) -> None:
    for listener in list(listeners):
        listener(is_leaving)


def lost(error: BaseException) -> LostWorker:
    """Does all that is to be done when a collective has failed, and returns what to raise."""
    if witness is not None:
        witness.leave(LOST)
    tell_listeners(is_leaving=True)
    cause = witness.cause() if witness is not None else ""
    return LostWorker(f"this worker lost the others: {cause or f'{_UNKNOWN}. The connection said: {error}'}")


def _is_echo(error: BaseException) -> bool:
    return (
        isinstance(error, RuntimeError)
        and not isinstance(error, LostWorker)
        and bool(_BROKEN_CONNECTION.search(str(error)))
    )


@contextmanager
def noticing_loss() -> Iterator[None]:
    """For code whose collectives do not go through `messages.wait`."""
    try:
        yield
    except RuntimeError as error:
        if _is_echo(error):
            raise lost(error) from None
        raise


def note_origin(error: BaseException, rank: int) -> None:
    """For the copy of another worker's error that this one is about to raise."""
    error.add_note(f"{_ORIGIN}{rank})")


def show_one_traceback(rank: int) -> None:
    """From now on, an uncaught error that only echoes another worker's takes one line."""
    global _rank
    earlier, is_installed, _rank = sys.excepthook, _rank is not None, rank

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        error = lost(error) if _is_echo(error) else error
        origin = next((note for note in getattr(error, "__notes__", ()) if note.startswith(_ORIGIN)), "")
        summary = " ".join(f"{type(error).__name__}: {error} {origin}".split())
        is_own = not (origin or isinstance(error, LostWorker))
        if witness is not None:
            witness.leave(f"raised {summary[:300]}" if is_own else LOST)
        if is_own:
            earlier(kind, error, trace)
        else:
            print(f"samestep: worker {_rank} stops. {summary}", file=sys.stderr, flush=True)

    if not is_installed:
        sys.excepthook = show
