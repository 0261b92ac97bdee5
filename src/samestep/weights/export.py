"""`engine.export`: sends a live model's tensors to the main worker, one at a time, for the writer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.checkpoint.layout import local_rows
from samestep.checkpoint.run import Run, together
from samestep.checkpoint.storage import Options, StrPath, location
from samestep.optim.core import shards
from samestep.optim.core.state import REST
from samestep.reporting import listing, warn
from samestep.tensors import is_dtensor, row_count
from samestep.weights.layout import layout_of, plain_state
from samestep.weights.sources import Weight
from samestep.weights.writer import Output, in_type, like_of, size_in_bytes, write_directory
from samestep.workers import Workers

_CALL = "engine.export"


def export(
    run: Run,
    model: nn.Module,
    directory: StrPath,
    options: Options,
    dtype: torch.dtype | None,
    max_shard_size: int | str,
    first_rests: Mapping[Tensor, Tensor],
) -> None:
    """All workers call this together. `first_rests` are the master bits that no optimizer has taken over yet."""
    workers = run.workers

    def describe() -> Any:
        if not isinstance(model, nn.Module):
            raise TypeError(f"export needs a torch.nn.Module, not {type(model).__name__}")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype={dtype!r} must be a floating-point type, such as torch.bfloat16, or None")
        state = plain_state(model)
        return state, layout_of(model, state), location(directory, options), size_in_bytes(max_shard_size)

    state, layout, path, limit = together(workers, _CALL, describe)
    layout = workers.broadcast(_CALL, layout)
    values = {key: state[own] for key, own in (layout.keys or dict(zip(state, state, strict=True))).items()}
    tensors = {key: value for key, value in values.items() if torch.is_tensor(value) and value.layout == torch.strided}
    if empty := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"{listing(empty)} has no values yet: export the model that prepare_model returned")
    held = {key: _held(run, tensor, first_rests) for key, tensor in tensors.items()}
    likes = {key: like_of(tuple(tensor.shape), tensor.dtype, dtype) for key, tensor in tensors.items()}
    everyone = workers.exchange(_CALL, {key: (likes[key].dtype, likes[key].shape, held[key][0]) for key in held})
    outputs = {}
    for key, (_, weight) in held.items():
        if len({theirs.get(key, ())[:2] for theirs in everyone}) > 1 or len(set(map(len, everyone))) > 1:
            raise ValueError("the workers gave export different models or types: make the same call on all")
        # The first worker that has some rows sends them, so the main one never waits for what it has itself.
        senders = {theirs[key][2]: rank for rank, theirs in reversed(list(enumerate(everyone))) if theirs[key][2]}
        outputs[key] = Output(likes[key], partial(_gather, workers, key, weight, likes[key], senders))
    write_directory(workers, path, outputs, layout, limit)
    if workers.is_main and layout.warning:
        warn(layout.warning)
    if workers.is_main and (left_out := [key for key in values if key not in tensors]):
        warn(f"export has left out {listing(left_out)}, which safetensors cannot hold")


def _held(run: Run, tensor: Tensor, first_rests: Mapping[Tensor, Tensor]) -> tuple[range, Weight]:
    """The rows that this worker has together with their master bits, and the way to read them."""
    local, everything = shards.local(tensor).detach(), range(row_count(tensor.shape))
    local_range = (local_rows(tensor) if is_dtensor(tensor) else None) or range(row_count(local.shape))
    rows = run.rows.get(tensor, local_range if is_dtensor(tensor) else everything)
    states = (optimizer.state.get(tensor) for optimizer in run.optimizers.values())
    rest = next((shards.local(each[REST]) for each in states if isinstance(each, dict) and REST in each), None)
    rest, rest_range = (first_rests[tensor], local_range) if tensor in first_rests else (rest, rows)

    def part(values: Tensor, held: range, wanted: range) -> Tensor:
        return (values[wanted.start - held.start : wanted.stop - held.start] if values.ndim else values).cpu()

    def read(wanted: range) -> tuple[Tensor, Tensor | None]:
        return part(local, local_range, wanted), None if rest is None else part(rest, rest_range, wanted)

    return rows, Weight(tensor.dtype, tuple(tensor.shape), read, rest is not None)


def _gather(workers: Workers, key: str, weight: Weight, like: Tensor, senders: dict[range, int]) -> list[Tensor]:
    def prepare() -> dict[range, Tensor]:
        parts = {rows: in_type(key, weight, rows, like.dtype) for rows, rank in senders.items() if rank == workers.rank}
        for rows in senders.keys() - parts.keys() if workers.is_main else ():
            parts[rows] = torch.empty(len(rows), *like.shape[1:], dtype=like.dtype, device="cpu")
        return parts

    parts = together(workers, _CALL, prepare)
    for rows, part in parts.items():
        if senders[rows] != 0 and part.numel():
            data = part.view(-1).view(torch.uint8)  # gloo lacks some types.
            if workers.is_main:
                dist.recv(data, senders[rows], group=workers.host_group)
            else:
                dist.send(data, 0, group=workers.host_group)
    return [parts[rows] for rows in sorted(parts, key=lambda rows: rows.start)]
