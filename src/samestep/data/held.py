"""Cuts a global batch that every worker holds, for `step.over`."""

from collections.abc import Iterator
from numbers import Number
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from samestep.data.batches import fingerprint
from samestep.data.plan import cut_global
from samestep.data.share import Place, Share
from samestep.data.sketches import Trace
from samestep.dividing import places_of
from samestep.nested import children, map_leaves, tensors_in
from samestep.tensors import fingerprint as tensor_fingerprint
from samestep.workers import Workers


def share_of(batch: Any, micro_batch_size: int | None, workers: Workers, in_rounds: bool) -> Share:
    """This worker's micro-batches: `batch` with each array and list in it sliced. It has a filler if it has none."""
    if micro_batch_size is not None and (type(micro_batch_size) is not int or micro_batch_size < 1):
        raise ValueError(f"micro_batch_size={micro_batch_size!r} must be a whole number of samples, at least 1")
    are_fields = _is_list_of_fields(batch)

    def is_column(value: Any) -> bool:
        return _is_array(value) or (isinstance(value, list | range) and not (are_fields and value is batch))

    columns: list[Any] = []

    def note(column: Any) -> Any:
        columns.append(column)
        return column

    map_leaves(note, batch, is_column)
    lengths = sorted({len(column) for column in columns})
    if len(lengths) != 1 or not lengths[0]:
        raise ValueError(
            f"step.over needs a batch with samples: a tensor, an array, a list, or a tuple or dict of them that are "
            f"equally long. This {type(batch).__name__} has {f'lengths {lengths}' if lengths else 'none of those'}"
        )
    plan = cut_global(lengths[0], micro_batch_size, workers.world_size)
    counts, in_order = [len(cuts) for cuts in plan], [cut for cuts in plan for cut in cuts]
    own = [in_order[place] for place in places_of(counts, workers.rank, in_rounds)]
    pieces = [map_leaves(itemgetter(slice(cut.start, cut.stop)), batch, is_column) for cut in own or in_order[:1]]
    sizes, trace = [cut.stop - cut.start for cut in own], Trace(_checksum(columns, lengths[0]))
    with_cut = fingerprint(micro_batch_size, trace.sketch)
    return Share(pieces if own else [], sizes, counts, lengths[0], with_cut, [] if own else pieces, trace)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _is_list_of_fields(batch: Any) -> bool:
    """Tells `[x, y]`, as torch's collate function gives it, from a list of samples."""
    if not isinstance(batch, list) or not batch or not all(map(_is_array, batch)) or len(set(map(len, batch))) > 1:
        return False
    if len({(item.ndim, item.dtype) for item in batch}) > 1:
        return True
    raise ValueError(
        f"step.over cannot tell whether this list holds {len(batch)} samples, or fields of {len(batch[0])} samples "
        "each: pass tuple(batch) for fields, and torch.stack(batch) or {'samples': batch} for samples"
    )


def _checksum(columns: list[Any], length: int) -> int:
    total = fingerprint(length)
    pending = list(columns)
    while pending:
        value = pending.pop()
        if isinstance(value, torch.Tensor):
            total = tensor_fingerprint(value, total)  # It copies little from a GPU.
        elif isinstance(value, range | np.ndarray | str | bytes | Number):
            total = fingerprint(repr(value) if isinstance(value, range) else value, total)
        else:
            items = children(value)
            pending += tensors_in(value) if items is None else items
    return total


class NoData:
    """Stands in for the loader of a `steps` loop that has none: its steps have no samples, and its epoch no end."""

    def __init__(self, workers: Workers) -> None:
        self.place = Place()
        self._share = Share([], [], [0] * workers.world_size, 0, 0, [])

    def training_epoch(self) -> Iterator[tuple[Share, Place]]:
        while True:
            yield self._share, self.place
