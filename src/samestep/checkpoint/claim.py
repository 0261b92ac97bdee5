"""One run's claim on a directory: a lock that ends with its process, and a heartbeat that ends with its machine.

A file server keeps a dead machine's lock for a while (NFSv4) or for ever (NFSv3). So the holder also touches the lock
file every second, and a lock from another machine whose file has stopped changing is taken over.
"""

import contextlib
import errno
import os
import socket
import threading
import time
import weakref
from pathlib import Path

from samestep.reporting import warn

LOCK_FILE = ".samestep-lock"
_BEAT_SECONDS = 1.0
# A run that is being restarted may find its predecessor still on the way out.
_PATIENCE_SECONDS = 2.0
# Over NFSv4's lease of 90 s, so that a server which can end the lock itself does.
_LAPSE_SECONDS = 100.0
_SUSPICION_SECONDS = 5.0


def _machine() -> str:
    """Differs between two machines, and on one after a reboot."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else socket.gethostname()


def _beat(descriptor: int, released: threading.Event) -> None:
    while not released.wait(_BEAT_SECONDS):
        with contextlib.suppress(OSError, TypeError):  # Windows takes no descriptor here, and has no lock to keep up.
            os.utime(descriptor)


def _let_go(descriptor: int, released: threading.Event, heart: threading.Thread, owner: int) -> None:
    if os.getpid() != owner:
        return
    released.set()
    if heart is not threading.current_thread():
        heart.join()
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
    os.close(descriptor)


class Claim:
    """Holds `directory` for this process until `release`, or until the process or this object is gone."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._file = directory, directory / LOCK_FILE
        self._locked = True
        self._descriptor = descriptor = self._acquire()
        with contextlib.suppress(OSError):  # A full disk must not keep a run from loading.
            os.ftruncate(descriptor, 0)
            # After the first byte, which is the locked one: on CIFS others cannot read what is locked.
            os.write(descriptor, f"\n{_machine()}\n".encode())
        released = threading.Event()
        heart = threading.Thread(target=_beat, args=(descriptor, released), name="samestep-claim", daemon=True)
        heart.start()
        self.release = weakref.finalize(self, _let_go, descriptor, released, heart, os.getpid())

    def check(self) -> None:
        """Raise if another run has taken the directory over, as it may while this machine is frozen or cut off."""
        try:
            lost = not os.path.samestat(self._file.stat(), os.fstat(self._descriptor))
        except FileNotFoundError:
            return
        except OSError as error:
            lost = error.errno == errno.ESTALE
        if lost and self._locked:
            raise RuntimeError(
                f"another run has taken over {self._directory}, since this one seemed dead: stop this one"
            )

    def _acquire(self) -> int:
        started, first_seen, has_said_so = time.monotonic(), None, False
        while True:
            # Opened anew each time, which makes NFS drop what it has cached of the file.
            descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
            if self._try_lock(descriptor):
                return descriptor
            seen, holder = os.fstat(descriptor).st_mtime_ns, self._holder(descriptor)
            os.close(descriptor)
            first_seen = seen if first_seen is None else first_seen
            waited = time.monotonic() - started
            if seen != first_seen and waited > _PATIENCE_SECONDS:
                raise RuntimeError(
                    f"another run is using {self._directory}: stop it, or give this run a directory of its own"
                )
            if waited > _LAPSE_SECONDS:
                self._take_over(holder)
                started, first_seen = time.monotonic(), None
            elif seen == first_seen and waited > _SUSPICION_SECONDS and not has_said_so:
                has_said_so = True
                warn(f"{self._directory} is locked by a run that seems dead: waiting up to {_LAPSE_SECONDS:.0f} s")
            time.sleep(0.1)

    def _try_lock(self, descriptor: int) -> bool:
        try:
            # Unlike flock, this lock does not pass to forked loader processes, which outlive a killed worker.
            os.lockf(descriptor, os.F_TLOCK, 1)
        except (OSError, AttributeError) as error:
            if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
                return False
            self._locked = False
            warn(f"{self._directory} cannot be locked, so a second run on it would go unnoticed")
        return True

    @staticmethod
    def _holder(descriptor: int) -> str:
        """The machine that holds the lock, or "" if it has not said."""
        try:
            return os.pread(descriptor, 256, 1).decode(errors="replace").partition("\n")[0]
        except OSError:
            return ""

    def _take_over(self, holder: str) -> None:
        # This machine's kernel ends a lock with its process, and a holder that gave no name may never have beaten.
        if holder in ("", _machine()):
            raise RuntimeError(
                f"another run is using {self._directory}, and may be suspended: stop it. "
                f"If its machine has died, delete {self._file}"
            )
        self._file.unlink(missing_ok=True)
        warn(f"taking over {self._directory} from a run on another machine, silent for {_LAPSE_SECONDS:.0f} s")
