"""Short messages between the workers of one machine, over Unix sockets.

Every step needs two small agreements. gloo hands each one between three threads, which takes from 0.4 to over 1 ms;
a blocking socket takes a twentieth of that.
"""

import os
import socket
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Self


class Channel:
    """A star around the main worker, which has a socket to each other worker. They have one to it."""

    LONGEST = 2**16  # bytes from each worker
    MOST_WORKERS = 16

    def __init__(self, sockets: list[socket.socket], rank: int, world_size: int, timeout: float) -> None:
        self._sockets, self._rank, self._world_size = sockets, rank, world_size
        for each in sockets:
            each.settimeout(timeout)
        close = weakref.finalize(self, _close, sockets)
        # A loader process that kept these open would hide its worker's death from the others.
        os.register_at_fork(after_in_child=close)

    @classmethod
    def open(cls, rank: int, world_size: int, all_gather: Callable[[Any], list[Any]], timeout: float) -> Self | None:
        """A channel, or `None` on all workers if any cannot reach the main one's socket, as on another machine."""
        if world_size > cls.MOST_WORKERS:
            return None
        with ExitStack() as stack:
            own = path = None
            with suppress(OSError, AttributeError):  # No place to write, too long a path, or no such sockets.
                own = stack.enter_context(socket.socket(socket.AF_UNIX))
                if rank == 0:
                    # Only this user can enter the directory, and it is gone once the workers have connected.
                    address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="samestep-")), "s")
                    own.bind(address)
                    own.listen(world_size)
                    path = address
            path = all_gather(path)[0]
            reached = own is not None and path is not None and (rank == 0 or own.connect_ex(path) == 0)
            if not all(all_gather(reached)):
                return None
            assert own is not None
            if rank > 0:
                own.sendall(bytes([rank]))
                return cls([own.dup()], rank, world_size, timeout)
            accepted = [own.accept()[0] for _ in range(1, world_size)]
            return cls(sorted(accepted, key=lambda each: _receive(each, 1)), rank, world_size, timeout)

    def all_gather(self, own: bytes) -> list[bytes]:
        # With its length, so that workers which are at different calls get an error and not each other's bytes.
        size, message = len(own), len(own).to_bytes(4) + own
        if self._rank == 0:
            rows = [own]
            for rank, each in enumerate(self._sockets, 1):
                if _receive(each, 4) != message[:4]:
                    raise ConnectionError(f"worker {rank} is at another engine call than worker 0")
                rows.append(_receive(each, size))
            joined = b"".join(rows)
            for each in self._sockets:
                each.sendall(joined)
            return rows
        self._sockets[0].sendall(message)
        joined = _receive(self._sockets[0], size * self._world_size)
        return [joined[start : start + size] for start in range(0, len(joined), size)]

    def close(self) -> None:
        _close(self._sockets)


def _receive(source: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (part := source.recv(size - len(received))):
            raise ConnectionError("connection closed by peer")
        received += part
    return received


def _close(sockets: list[socket.socket]) -> None:
    for each in sockets:
        each.close()
