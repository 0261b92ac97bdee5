"""This process's place among the workers, and the collectives that the rest of the library uses."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar, cast

import torch
import torch.distributed as dist

from samestep.workers import losses
from samestep.workers.devices import choose_devices
from samestep.workers.messages import DifferentCalls, Message, threads_that_take_turns
from samestep.workers.rendezvous import has_process_group, prepare_for_gloo, refuse_bare_srun, start_process_group

T = TypeVar("T")


@dataclass(eq=False)
class Workers:
    """The workers of one run, seen from one of them. Alone, every collective returns at once."""

    rank: int
    local_rank: int
    world_size: int
    devices: list[torch.device]
    timeout: timedelta | None = None
    world: "dist.ProcessGroup | None" = None
    _tensor_groups: dict[bool, "dist.ProcessGroup"] = field(default_factory=dict)
    rescue: Callable[[DifferentCalls], None] | None = None
    """Called when workers turn out to be at different calls, to free those that only announced theirs and went on."""
    _unread: Message[Any] | None = None

    _joined: ClassVar[Any] = None

    @classmethod
    def join(
        cls, device: torch.device | str | int | None = None, backend: str | None = None, timeout: float | None = None
    ) -> Self:
        """Takes the process group that exists (Ray's), starts the launcher's (torchrun's), or runs alone."""
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout={timeout!r} must be a positive number of seconds")
        if (
            backend is not None
            and ":" not in backend
            and dist.is_available()
            and not dist.is_backend_available(backend)
        ):
            raise ValueError(
                f"backend={backend!r} is not available in this build of torch: leave it out, or use 'gloo'"
            )
        limit = None if timeout is None else timedelta(seconds=timeout)
        refuse_bare_srun()
        devices = choose_devices(device)
        if devices[0].type not in ("cpu", "mps"):
            torch.accelerator.set_device_index(devices[0].index)
        if not has_process_group() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            start_process_group(backend or _default_backend(devices[0]), limit)
        if not has_process_group():
            return cls(0, 0, 1, devices)
        # Process groups hold threads and sockets for good, so a second engine shares those of the first.
        last = cls._joined
        if last is None or (last.world, last.devices, last.timeout) != (dist.group.WORLD, devices, limit):
            local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
            cls._joined = cls(dist.get_rank(), local_rank, dist.get_world_size(), devices, limit, dist.group.WORLD)
            if cls._joined.world_size > 1:
                cls._joined._connect()
        return cls._joined

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def alone(self) -> "Workers":
        """This worker as a run of its own."""
        return Workers(0, self.local_rank, 1, self.devices)

    @cached_property
    def host_group(self) -> "dist.ProcessGroup":
        """For what the host knows: using it never waits for a GPU."""
        return self.new_host_group()

    def group_for(self, device: torch.device) -> "dist.ProcessGroup":
        """For tensors on this device. The script's default group may lack its back end, and has its own collectives."""
        return self._tensor_groups[device.type == "cpu"]

    def new_host_group(self) -> "dist.ProcessGroup":
        """A fresh gloo group of all workers. All must call this together."""
        with threads_that_take_turns():
            return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=self.timeout))

    def exchange(self, call: str, value: T) -> list[T]:
        """Every worker's value, by rank. `call` says, in words for the user, where in the program all should be."""
        if self.world_size == 1:
            return [value]
        self.read_announcement()
        return self._read(Message(self.host_group, call, value))

    def announce(self, call: str) -> None:
        """As `barrier`, but without waiting: workers at different calls are noticed at the next message."""
        self.read_announcement()
        self._unread = Message(self.host_group, call, None, waits=False)

    def read_announcement(self) -> None:
        message, self._unread = self._unread, None
        if message is not None:
            self._read(message)

    def broadcast(self, call: str, value: T, source: int = 0) -> T:
        """One worker's value, by default the main one's."""
        return cast(T, self.exchange(call, value if self.rank == source else None)[source])

    def barrier(self, call: str) -> None:
        self.exchange(call, None)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The other workers run the block once the main one has finished it."""
        if not self.is_main:
            self.barrier("engine.main_first")
        yield
        if self.is_main:
            self.barrier("engine.main_first")

    def _read(self, message: Message[T]) -> list[T]:
        try:
            return message.read()
        except DifferentCalls as error:
            if self.rescue is not None:
                self.rescue(error)
            raise

    def _connect(self) -> None:
        prepare_for_gloo()
        losses.show_one_traceback(self.rank)
        _ = self.host_group  # Made now, while all workers are here.
        self._tensor_groups[True] = self.new_host_group()
        self._tensor_groups[False] = cast(dist.ProcessGroup, dist.new_group(timeout=self.timeout))
        if self.device.type != "cpu":
            # NCCL connects at a group's first collective, and blocks until all are there: not inside a backward pass.
            dist.all_reduce(torch.zeros(1, device=self.device), group=self.group_for(self.device))


def _default_backend(device: torch.device) -> str:
    if device.type == "cpu":
        return "gloo"
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.accelerator.device_count():
        warnings.warn(
            "this machine has more workers than each sees GPUs, and NCCL refuses two on one GPU, so they use gloo, "
            "which is slower: start one worker for each GPU, or pass backend='nccl' if each has its own",
            stacklevel=4,
        )
        return "gloo"
    return f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
