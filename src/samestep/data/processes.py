"""Runs our own dataset wrappers in loader processes, set up as the user's loader asked."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import parent_process
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from samestep.data.share import unchanged

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def loader_like(user: DataLoader, dataset: Any, kind: type[DataLoader] = DataLoader, **options: Any) -> DataLoader:
    """A loader of whole shares from `dataset`, with the user's process and memory options."""
    return kind(
        dataset,
        batch_size=None,
        collate_fn=unchanged,
        num_workers=user.num_workers,
        pin_memory=user.pin_memory,
        timeout=user.timeout,
        worker_init_fn=_Start(user.worker_init_fn),
        multiprocessing_context=user.multiprocessing_context,
        prefetch_factor=user.prefetch_factor,
        persistent_workers=user.persistent_workers,
        generator=torch.Generator(),  # Starting an epoch would otherwise draw from the global one.
        **options,
    )


def start(loader: DataLoader) -> Iterator[Any]:
    """Starts an epoch. New loader processes inherit a mask that holds back Ctrl-C and SIGTERM."""
    if loader.num_workers == 0 or not hasattr(signal, "pthread_sigmask"):
        return iter(loader)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@dataclass
class _Start:
    user_fn: Callable[[int], None] | None

    def __call__(self, process: int) -> None:
        _outlive_stop_signals()
        info = get_worker_info()
        assert info is not None
        # Users' code expects its own dataset here, not our wrapper; the record is frozen.
        object.__setattr__(info, "dataset", info.dataset.dataset)  # type: ignore[attr-defined]
        if self.user_fn is not None:
            self.user_fn(process)


def _outlive_stop_signals() -> None:
    """A signal to the whole job must leave the worker its data, so that it can finish the step and save.

    The worker's own SIGTERM, which is how torch and multiprocessing end a loader process, still counts.
    """
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=_leave_when_told, daemon=True).start()
    elif hasattr(signal, "pthread_sigmask"):
        os.setpgrp()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def _leave_when_told() -> None:
    worker = parent_process()
    assert worker is not None
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != worker.pid:
        pass
    os._exit(0)
