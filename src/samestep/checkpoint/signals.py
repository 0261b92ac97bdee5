"""SIGTERM and Ctrl-C as requests to stop after the current step."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

# One Ctrl-C can arrive twice, from the terminal and from a launcher that passes it on.
_ECHO_SECONDS = 2.0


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
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            # A loop that was abandoned may be collected on any thread.
            with contextlib.suppress(ValueError):
                for number, handler in previous.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._received_at = number, time.monotonic()
            if self._announce:
                # print is not safe in a handler, and the terminal may be gone.
                with contextlib.suppress(OSError):
                    os.write(2, b"\nFinishing this step and saving. Press Ctrl-C again to stop without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
