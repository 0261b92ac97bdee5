"""Which devices belong to this worker: alone, under torchrun or under Ray."""

import os
import sys
from collections.abc import Sequence

import torch


def under_ray() -> bool:
    """Whether this process is a worker of Ray Train. It never imports Ray to find out."""
    if "ray.train" not in sys.modules:
        return False
    try:
        return sys.modules["ray.train"].get_context().get_world_rank() is not None
    except RuntimeError:
        return False


def visible_indices(assigned: Sequence[int | str], visible: str | None) -> list[int]:
    """torch's indices for the GPUs that Ray assigned, which Ray names as `CUDA_VISIBLE_DEVICES` does."""
    if visible is None:
        return [int(gpu) for gpu in assigned]
    names = [name.strip() for name in visible.split(",")]
    for gpu in assigned:
        if str(gpu) not in names:
            raise RuntimeError(
                f"Ray gave this worker GPU {gpu}, which is not in CUDA_VISIBLE_DEVICES={visible!r}: "
                "leave that variable as Ray sets it"
            )
    return [names.index(str(gpu)) for gpu in assigned]


def local_indices(count: int, local_rank: int, local_world_size: int) -> list[int]:
    """This worker's equal part of a machine's `count` devices, starting with the one at its local rank."""
    if count < local_world_size or local_rank >= count:
        return [local_rank % count]
    return list(range(local_rank, count - count % local_world_size, local_world_size))


def assigned_devices() -> list[torch.device]:
    """Every accelerator that this worker was given, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return [torch.device("cpu")]
    if accelerator.type == "cuda" and under_ray():
        indices = visible_indices(sys.modules["ray"].get_gpu_ids(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    else:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if accelerator.type == "mps" and local_world_size > 1:
            return [torch.device("cpu")]  # No back end has collectives for Apple's GPUs.
        indices = local_indices(torch.accelerator.device_count(), local_rank, local_world_size)
    return [torch.device(accelerator.type, index) for index in indices] or [torch.device("cpu")]


def choose_devices(device: torch.device | str | int | None) -> list[torch.device]:
    """The worker's devices, narrowed to the user's choice. A bare type such as "cuda" keeps the assigned indices."""
    assigned = assigned_devices()
    if device is None:
        return assigned
    chosen = torch.device(device)
    if chosen.type == "cpu":
        return [torch.device("cpu")]
    if chosen.type != assigned[0].type or (chosen.index or 0) >= torch.accelerator.device_count():
        raise ValueError(f"device={device!r} is not available here: leave it out to use {assigned[0]}")
    return assigned if chosen.index is None else [chosen]
