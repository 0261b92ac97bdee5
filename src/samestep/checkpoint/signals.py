"""SIGTERM and Ctrl-C as requests to stop after the current step."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

# One Ctrl-C can arrive twice, from the terminal and from a launcher that passes it on.
_ECHO_SECONDS = 2.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

# For each loop under way, outermost first: the handlers that it has displaced.
_displaced: list[dict[int, Any]] = []
_forking = threading.local()


def _give_back(handlers: dict[int, Any]) -> None:
    """Put displaced handlers back, unless the script has set new ones since."""
    for number, handler in handlers.items():
        if isinstance(getattr(signal.getsignal(number), "__self__", None), StopRequest):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _before_fork() -> None:
    # Python drops a signal that reaches a new child before its hooks have run, so the signal has to wait.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS) if _displaced else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    """A child has no step to finish: with our handlers, nothing but SIGKILL would end it."""
    while _displaced:
        _give_back(_displaced.pop())
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


class StopRequest:
    """Remembers the first SIGTERM or SIGINT. A later Ctrl-C interrupts at once, as a way out of a step that hangs."""

    def __init__(self, announce: bool) -> None:
        self.signal = 0
        self._announce = announce
        self._received_at = 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the two signals, unless this is not the main thread (as under Ray), where Python cannot."""
        self.signal = 0
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous: dict[int, Any] = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        _displaced.append(previous)
        for number in _STOP_SIGNALS:
            signal.signal(number, self._handle)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # A loop that was abandoned may be collected on any thread.
                _give_back(previous)
                _displaced.remove(previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._received_at = number, time.monotonic()
            if self._announce:
                # print is not safe in a handler, and the terminal may be gone.
                with contextlib.suppress(OSError):
                    os.write(2, b"\nFinishing this step and saving. Press Ctrl-C again to stop without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
