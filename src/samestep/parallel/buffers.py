"""Keeps buffers that change in the forward pass the same on any number of workers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.dividing import places_of
from samestep.parallel.batch_norm import Statistics
from samestep.parallel.flat import broadcast
from samestep.torch_private import is_batch_norm, is_saved_buffer
from samestep.workers import Workers
from samestep.workers.messages import wait


class Notes(NamedTuple):
    """What this worker's micro-batches of one pass did to BatchNorm's statistics."""

    counts: Sequence[int]
    in_rounds: bool
    own: list[Tensor]


class Buffers:
    """The buffers of all prepared models. On one worker without `bitwise`, they are left to torch."""

    def __init__(self, workers: Workers, bitwise: bool) -> None:
        self.layers: list[nn.Module] = []
        """The BatchNorm layers whose statistics stay at the step's start until they are merged."""
        self.unshared: set[nn.Module] = set()
        """The modules whose buffers are meant to differ between workers."""
        self._workers = workers
        self._bitwise = bitwise
        self._others: list[tuple[nn.Module, str]] = []
        self._statistics: Statistics | None = None
        self._passes: list[Notes] = []
        self._before: Tensor | None = None
        self._plain_start: Tensor | None = None
        self._filler_start: Tensor | None = None

    def watch(self, model: nn.Module, broadcast_others: bool) -> None:
        if self._workers.world_size == 1 and not self._bitwise:
            return
        for module in model.modules():
            if not (broadcast_others or self._bitwise):
                self.unshared.add(module)
            if is_batch_norm(module) and not isinstance(module, nn.SyncBatchNorm):
                if module.running_mean is not None and module not in self.layers:
                    self.layers.append(module)
            elif module not in self.unshared:
                # One that is not saved is a cache, and may have grown to another size on another worker.
                names = (name for name, _ in module.named_buffers(recurse=False))
                self._others += [(module, name) for name in names if is_saved_buffer(module, name)]

    @property
    def unmerged_passes(self) -> int:
        return len(self._passes)

    def begin_pass(self, counts: Sequence[int], in_rounds: bool) -> None:
        if self.layers or self._others:
            self._passes.append(Notes(counts, in_rounds, []))

    def begin_micro_batch(self) -> None:
        self._before = self._current().read() if self.layers else None

    def end_micro_batch(self, is_filler: bool) -> None:
        before, self._before = self._before, None
        if before is not None:
            statistics = self._current()
            if not is_filler and self._passes:
                self._passes[-1].own.append(statistics.difference(before, statistics.read()))
            statistics.write(before)

    @contextmanager
    def plain_batch(self, is_filler: bool, accumulating: bool) -> Iterator[None]:
        """One batch of a plain loop. All of a worker's batches since the last update count as one micro-batch."""
        if not self.layers:
            yield
            return
        before = self._current().read()
        if not accumulating or self._plain_start is None:
            self._plain_start = before
        self._filler_start = before if is_filler else None
        try:
            yield
        finally:
            self._undo_filler()

    def merge(self, plain: bool = False) -> None:
        """Gives all workers the buffers that one worker would have after the micro-batches since the last call."""
        if plain and self._plain_start is not None:
            self._undo_filler()
            statistics = self._current()
            note = statistics.difference(self._plain_start, statistics.read())
            self._passes.append(Notes([1] * self._workers.world_size, False, [note]))
            statistics.write(self._plain_start)
        passes, self._passes, self._plain_start = self._passes, [], None
        if self._workers.world_size > 1 and (self.layers or self._others):
            own = [buffer for layer in self.layers for buffer in layer.buffers(recurse=False)]
            own += [getattr(module, name) for module, name in self._others]
            broadcast(self._workers, [buffer.data for buffer in own if buffer is not None])
        if self.layers and passes:
            statistics = self._current()
            state = statistics.read()
            for notes in passes:
                for note in self._in_order(notes, state):
                    state = statistics.compose(state, note)
            statistics.write(state)

    def forget(self) -> None:
        """Drops what an unfinished step has noted."""
        self._passes = []

    def _undo_filler(self) -> None:
        if self._filler_start is not None:
            self._current().write(self._filler_start)
            self._filler_start = None

    def _in_order(self, notes: Notes, like: Tensor) -> list[Tensor]:
        """All workers' notes, by place. A micro-batch that was never reached has one that changes nothing."""
        if self._workers.world_size == 1:
            return notes.own
        own = torch.stack(notes.own + [torch.zeros_like(like)] * (max(notes.counts) - len(notes.own)))
        rows = [torch.empty_like(own) for _ in notes.counts]
        wait(dist.all_gather(rows, own, group=self._workers.group_for(own.device), async_op=True))
        by_place: dict[int, Tensor] = {}
        for rank, row in enumerate(rows):
            by_place.update(zip(places_of(notes.counts, rank, notes.in_rounds), row, strict=False))
        return [by_place[place] for place in sorted(by_place)]

    def _current(self) -> Statistics:
        if self._statistics is None or self._statistics.key != Statistics.key_of(self.layers):
            with torch.inference_mode(False):  # It outlives the evaluation that may be the first to ask.
                self._statistics = Statistics(self.layers)
        return self._statistics
