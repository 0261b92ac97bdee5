"""Runs a compiled function on several threads at once."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache

import torch

from samestep import torch_private

WORTH_THREADS = 1 << 15
"""Fewer elements than this are updated sooner than threads are started."""

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@cache
def _openmp() -> Callable[..., None] | None:
    """The entry to torch's own OpenMP team. A second pool would compete with that one, which spins between ops."""
    try:
        parallel = ctypes.CDLL(torch_private.extension_path()).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


def run_on_threads(function: Callable[[int], None], argument: int) -> None:
    """Calls a ctypes function once on each of torch's number of threads, and waits for all."""
    count = torch.get_num_threads()
    # GNU OpenMP's team does not survive a fork, and waiting for it would hang.
    if count > 1 and not _forked and (parallel := _openmp()):
        parallel(function, argument, count, 0)
        return
    others = [threading.Thread(target=function, args=(argument,)) for _ in range(count - 1)]
    try:
        for thread in others:
            thread.start()
        function(argument)
    finally:
        for thread in others:
            if thread.is_alive():
                thread.join()
