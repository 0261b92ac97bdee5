"""Loading from a URL, where bytes are slow and paid for: one worker reads what several need, and sends it on."""

import re
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.checkpoint.format import REQUESTS_AT_ONCE, Reader
from samestep.checkpoint.layout import local_rows, named_parameters
from samestep.checkpoint.run import Run, state_of, together
from samestep.checkpoint.storage import Location
from samestep.checkpoint.tree import encode, tensor_name, tensor_names
from samestep.tensors import is_dtensor, row_count
from samestep.workers import Workers
from samestep.workers.losses import noticing_loss
from samestep.workers.messages import wait

_CALL = "loading a checkpoint"
_BULK = re.compile(r"(workers/\d+/)?(models/|averages/|optimizers/(?![^/]+/groups/))")


def open_once(workers: Workers, path: Location) -> Reader:
    """A reader on each worker, for which only the main one has read the manifest and the headers."""
    first = together(workers, _CALL, lambda: Reader(path) if workers.is_main else None)
    index: list[Any] = [first.manifest, first.headers] if first else [None, None]
    if workers.world_size > 1:
        with noticing_loss():
            dist.broadcast_object_list(index, src=0, group=workers.host_group)
    return Reader(path, *index)


def fetch(run: Run, reader: Reader, extra: Mapping[str, Any], models_only: bool, *, bulk: bool) -> None:
    """Give `reader` the rows that this worker is going to ask for. All workers call this together.

    The `bulk` is the weights and what goes with them, which a load does not need to check that it fits.
    """
    workers = run.workers
    takers: dict[tuple[str, range], list[int]] = defaultdict(list)
    own = together(workers, _CALL, lambda: _wanted(run, reader, extra, models_only))
    own = {name: rows for name, rows in own.items() if bool(_BULK.match(name)) == bulk}
    for rank, wanted in enumerate(workers.exchange(_CALL, own)):
        for piece in wanted.items():
            takers[piece].append(rank)
    sources = {piece: ranks[number % len(ranks)] for number, (piece, ranks) in enumerate(takers.items())}

    def obtain(piece: tuple[str, range]) -> Tensor:
        stored = reader.stored(piece[0])
        return reader.read(*piece) if sources[piece] == workers.rank else stored.empty(piece[1])

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        tensors = together(workers, _CALL, lambda: dict(zip(own, threads.map(obtain, own.items()), strict=True)))
    for piece, ranks in takers.items():
        if workers.rank in ranks and len(ranks) > 1:
            _share(workers, tensors[piece[0]].view(-1).view(torch.uint8), sources[piece], ranks)
    reader.fetched |= {name: (own[name], tensor) for name, tensor in tensors.items()}


def _share(workers: Workers, data: Tensor, source: int, ranks: list[int]) -> None:
    group = workers.host_group
    if len(ranks) == workers.world_size:
        wait(dist.broadcast(data, source, group=group, async_op=True))
    elif workers.rank == source:
        for work in [dist.isend(data, rank, group=group) for rank in ranks if rank != source]:
            wait(work)
    else:
        wait(dist.irecv(data, source, group=group))


def _wanted(run: Run, reader: Reader, extra: Mapping[str, Any], models_only: bool) -> dict[str, range]:
    """By a stored tensor's name, the rows that a load will want. Whatever this misses is read when it is asked for."""
    manifest, rank = reader.manifest, run.workers.rank
    parameters = {name: parameter for parameter, name in named_parameters(run).items()}
    cut: dict[str, range | None] = {}
    needed: list[Any] = []

    def follow(name: str | None, parameter: Tensor | None) -> None:
        """A tensor with a row for each of a parameter's is sharded as that one's state is."""
        if name in reader.tensors and parameter is not None:
            rows = local_rows(parameter) if is_dtensor(parameter) else run.rows.get(parameter)
            cut[name] = rows if reader.tensors[name]["shape"][:1] == [row_count(parameter.shape)] else None

    def note(tensor: Tensor, name: str) -> str:
        follow(name, tensor if is_dtensor(tensor) else None)
        return name

    for name, parameter in parameters.items():
        note(parameter, f"models/{name}")
    for name, item in extra.items():
        encode(state_of(item), f"extra/{name}", note)
    for sections in (manifest["shared"], *manifest["workers"][rank : rank + 1]):
        needed += [state for name, state in sections["models"].items() if name in run.saved_models]
        needed += [state for name, state in sections["extra"].items() if name in extra]
        needed += [sections.get(each) for each in ("unlisted", "history", "parts")]
        for name, average in run.averages.items():
            for key, stored in sections.get("averages", {}).get(name, {}).get("weights", {}).items():
                follow(stored, average.parameters.get(key))
                needed.append({"$tensor": stored})
        for optimizer in () if models_only else sections["optimizers"].values():
            needed += [optimizer["groups"], optimizer["other"]]
            for name, state in optimizer["state"].items():
                if (owner := parameters.get(name)) is None or run.rows.get(owner, True):
                    needed.append(state)
                    for value in state.values() if isinstance(state, dict) else ():
                        follow(tensor_name(value), owner)
    whole = {name: reader.stored(name) for name in tensor_names(needed) if name in reader.tensors}
    wanted = {name: stored.rows if (rows := cut.get(name)) is None else rows for name, stored in whole.items()}
    return {name: rows for name, rows in wanted.items() if len(rows) * whole[name].row_bytes}
