"""Starts torch's process group from the environment that a launcher left."""

import atexit
import ipaddress
import os
import sys
import time
import uuid
from datetime import timedelta

import torch.distributed as dist


def start_process_group(backend: str, timeout: timedelta | None) -> None:
    """Joins the workers that `RANK`, `WORLD_SIZE` and `MASTER_ADDR` describe."""
    if _is_loopback(os.environ.get("MASTER_ADDR", "")):
        # The back ends would otherwise listen on an address that other machines can reach.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    patience = timeout or dist.default_pg_timeout
    store, rank, world_size = next(dist.rendezvous("env://", timeout=patience))
    store = dist.PrefixStore(_agree_on_attempt(store, rank, world_size, patience), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    atexit.register(_leave, os.getpid())


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _agree_on_attempt(store: dist.Store, rank: int, world_size: int, patience: timedelta) -> str:
    """A name that only the workers now alive know.

    torchrun keeps its store across restarts, so without a fresh prefix a worker reads its dead predecessors'
    addresses. The restart count will not do as one, because each machine's agent has its own.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"samestep/hello/{rank}", token)
        attempt = store.get(f"samestep/answer/{token}").decode()
        store.add(f"samestep/joined/{attempt}", 1)
        return attempt
    deadline = time.monotonic() + patience.total_seconds()
    while store.add(f"samestep/joined/{token}", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all {world_size} workers joined within {patience}: look at the others' logs")
        for other in range(1, world_size):
            store.set(f"samestep/answer/{store.get(f'samestep/hello/{other}').decode()}", token)
        time.sleep(0.01)
    return token


def _leave(pid: int) -> None:
    if os.getpid() == pid and dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
