"""SIGTERM and Ctrl-C as requests to stop after the current step."""

import contextlib
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

# One Ctrl-C can arrive twice, from the terminal and from a launcher that passes it on.
_ECHO_SECONDS = 2.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

# The requests that have handlers installed, outermost loop first.
_listening: list["StopRequest"] = []
_forking = threading.local()


def _before_fork() -> None:
    # Python drops a signal that reaches a new child before its hooks have run, so the signal has to wait.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS) if _listening else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    """A child has no step to finish: with our handlers, nothing but SIGKILL would end it."""
    for request in _listening[::-1]:
        request.stop_listening()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def exception_for(number: int) -> BaseException:
    """What ends a loop that this signal has stopped. At a prompt, Ctrl-C must not end the session."""
    is_interactive = hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules
    if number == signal.SIGINT and is_interactive:
        return KeyboardInterrupt("the step was finished and saved, and the loop goes on from there if you run it again")
    return SystemExit(128 + number)


class StopRequest:
    """Remembers the first SIGTERM or SIGINT. A later Ctrl-C interrupts at once, as a way out of a step that hangs."""

    def __init__(self, announce: bool) -> None:
        self.signal = 0
        self._announce = announce
        self._received_at = 0.0
        self._is_wanted = False
        self._displaced: dict[int, Any] = {}

    def listen(self) -> None:
        """Handle the two signals, unless this is not the main thread (as under Ray), where Python cannot."""
        self._is_wanted = True
        if self._displaced or threading.current_thread() is not threading.main_thread():
            return
        self._displaced = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        _listening.append(self)
        for number in _STOP_SIGNALS:
            signal.signal(number, self._handle)

    def stop_listening(self) -> int:
        """Put the script's handlers back, unless it has set new ones. Returns the signal received, and forgets it."""
        self._is_wanted = False
        if self._displaced and threading.current_thread() is threading.main_thread():
            for number, handler in self._displaced.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self._displaced = {}
            _listening.remove(self)
        received, self.signal = self.signal, 0
        return received

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._is_wanted:  # The loop was collected on another thread, which could not put the handlers back.
            self.stop_listening()
            signal.raise_signal(number)
            return
        if not self.signal:
            self.signal, self._received_at = number, time.monotonic()
            if self._announce:
                # print is not safe in a handler, and the terminal may be gone.
                with contextlib.suppress(OSError):
                    os.write(2, b"\nFinishing this step and saving. Press Ctrl-C again to stop without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
