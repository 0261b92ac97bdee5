"""Keeps buffers that change in the forward pass the same on any number of workers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.nested import dense_parts
from samestep.parallel.batch_norm import Statistics
from samestep.parallel.flat import broadcast
from samestep.parallel.tree import Tree, finish, subtree_sizes
from samestep.workers import Workers
from samestep.workers.messages import wait


class Buffers:
    """The buffers of all prepared models. On one worker without `bitwise`, they are left to torch."""

    def __init__(self, workers: Workers, bitwise: bool) -> None:
        self._workers = workers
        self._bitwise = bitwise
        self._layers: list[nn.Module] = []
        self._others: list[tuple[nn.Module, str, str]] = []
        self._statistics: Statistics | None = None
        self._passes: list[tuple[Sequence[int], Tree[torch.Tensor]]] = []
        self._plain_start: torch.Tensor | None = None
        self._filler_start: torch.Tensor | None = None

    def watch(self, model: nn.Module, broadcast_others: bool) -> None:
        if self._workers.world_size == 1 and not self._bitwise:
            return
        for path, module in model.named_modules():
            if isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
                if module.running_mean is not None and module not in self._layers:
                    self._layers.append(module)
            elif broadcast_others or self._bitwise:
                # One that is not saved is a cache, and may have grown to another size on another worker.
                names = (name for name, _ in module.named_buffers(recurse=False))
                saved = (name for name in names if name not in module._non_persistent_buffers_set)
                self._others += [(module, name, f"{path}.{name}".lstrip(".")) for name in saved]

    def begin_pass(self, counts: Sequence[int]) -> None:
        if self._layers or self._others:
            self._passes.append((counts, Tree(self._compose, sum(counts[: self._workers.rank]))))

    def begin_micro_batch(self) -> Any:
        """What `end_micro_batch` needs, or `None` if there is nothing to keep."""
        if not (self._layers or self._others):
            return None
        others = [_bytes(buffer) for buffer in self._other_buffers()] if self._bitwise else []
        return self._current().read() if self._layers else None, others

    def end_micro_batch(self, began: Any, is_filler: bool) -> None:
        if began is None:
            return
        before, others = began
        for (module, name, path), value in zip(self._others, others, strict=False):
            if not torch.equal(_bytes(getattr(module, name)), value):
                raise RuntimeError(
                    f"buffer {path!r} changes in the forward pass, so its value depends on which micro-batches a "
                    "worker runs: bitwise=True can follow only BatchNorm's statistics. Drop bitwise, or update the "
                    "buffer outside the micro-batch loop"
                )
        if before is not None:
            statistics = self._current()
            if not is_filler:
                self._passes[-1][1].push(statistics.difference(before, statistics.read()))
            statistics.write(before)

    @contextmanager
    def plain_batch(self, is_filler: bool, accumulating: bool) -> Iterator[None]:
        """One batch of a plain loop. All of a worker's batches since the last update count as one micro-batch."""
        if not self._layers:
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
            self.begin_pass([1] * self._workers.world_size)
            self._passes[-1][1].push(statistics.difference(self._plain_start, statistics.read()))
            statistics.write(self._plain_start)
        passes, self._passes, self._plain_start = self._passes, [], None
        if self._workers.world_size > 1 and (self._layers or self._others):
            own = [buffer for layer in self._layers for buffer in layer.buffers(recurse=False)]
            broadcast([buffer.data for buffer in own + self._other_buffers()], source=0)
        if self._layers and passes:
            statistics = self._current()
            state = statistics.read()
            for counts, tree in passes:
                tree.pad(sum(counts[: self._workers.rank + 1]), state.new_zeros(state.shape).clone)
                state = statistics.compose(state, finish(self._compose, counts, self._gather(counts, tree, state)))
            statistics.write(state)

    def forget(self) -> None:
        """Drops what an unfinished step has noted."""
        self._passes = []

    @property
    def unmerged(self) -> bool:
        return bool(self._passes)

    def _undo_filler(self) -> None:
        if self._filler_start is not None:
            self._current().write(self._filler_start)
            self._filler_start = None

    def _gather(self, counts: Sequence[int], tree: Tree[torch.Tensor], like: torch.Tensor) -> list[torch.Tensor]:
        if self._workers.world_size == 1:
            return tree.values
        held = [len(sizes) for sizes in subtree_sizes(tuple(counts))]
        own = torch.stack(tree.values + [like] * (max(held) - len(tree.values)))
        rows = [torch.empty_like(own) for _ in held]
        wait(dist.all_gather(rows, own, async_op=True))
        return [note for row, count in zip(rows, held, strict=True) for note in row[:count]]

    def _compose(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        assert self._statistics is not None
        return self._statistics.compose(first, second)

    def _current(self) -> Statistics:
        if self._statistics is None or self._statistics.key != Statistics.key_of(self._layers):
            with torch.inference_mode(False):  # It outlives the evaluation that may be the first to ask.
                self._statistics = Statistics(self._layers)
        return self._statistics

    def _other_buffers(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name, _ in self._others]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is equal to another only if all bits are, those of a NaN too."""
    return torch.cat([part.detach().contiguous().view(-1).view(torch.uint8) for part in dense_parts(tensor)])
