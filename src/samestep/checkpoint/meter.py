"""Says how far a long load or export has got. A short one says nothing."""

import sys
import time

SECONDS_BETWEEN_LINES = 5.0


class Meter:
    def __init__(self, doing: str, total: int | None = None, *, shown: bool = True) -> None:
        self._doing, self._total, self._shown = doing, total, shown
        self._done, self._last = 0, time.monotonic()

    def add(self, count: int) -> None:
        """`count` more bytes are done."""
        self._done += count
        if self._shown and time.monotonic() - self._last >= SECONDS_BETWEEN_LINES:
            self._last = time.monotonic()
            of_total = f" of {in_bytes(self._total)}" if self._total else ""
            print(f"{self._doing}: {in_bytes(self._done)}{of_total}", file=sys.stderr, flush=True)


def in_bytes(count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
