"""What `engine.steps` returns, and how it notices that the script has left the loop.

Python tells an iterator nothing of a `break`: it only drops its reference. So each `for` gets its own handle, whose
end pauses the loop even if the script keeps the iterator in a variable. The last handle's end closes it. A finaliser
cannot raise, so errors are put off until the next engine call or the exit.
"""

import _thread
import signal
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Protocol

from samestep.reporting import defer
from samestep.training.step import Step


class Call(Protocol):
    """One call of `engine.steps`."""

    def advance(self) -> Step:
        """Ends the step under way and begins the next, or raises `StopIteration`."""

    def pause(self) -> None:
        """Does what must not wait for a next step that may never come."""

    def close(self) -> None:
        """Ends the loop where it is."""


class Steps(Iterator[Step]):
    """A handle on one call of `engine.steps`."""

    def __init__(self, call: Call, handles: "weakref.WeakSet[Steps] | None" = None) -> None:
        self._call = call
        self._handles = weakref.WeakSet() if handles is None else handles
        self._handles.add(self)

    def __iter__(self) -> "Steps":
        return Steps(self._call, self._handles)

    def __next__(self) -> Step:
        return self._call.advance()

    def close(self) -> None:
        self._call.close()

    def __del__(self) -> None:
        try:
            self._call.pause() if any(handle is not self for handle in self._handles) else self._call.close()
        except KeyboardInterrupt as interrupt:
            if threading.current_thread() is threading.main_thread():
                self._afterwards = _Interrupt()
            else:
                defer(interrupt)
        except BaseException as error:
            defer(error)


class _Interrupt:
    """Raises Ctrl-C again just after the finaliser that made it. Its own runs no Python code, so cannot lose it."""

    __del__ = staticmethod(partial(_thread.interrupt_main, signal.SIGINT))
