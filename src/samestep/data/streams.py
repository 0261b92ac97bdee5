"""Shares of an iterable dataset: a worker reads the stream, and collates only its own samples."""

import copy
import sys
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from samestep.data import processes
from samestep.data.batches import Rows, fingerprint
from samestep.data.draws import Draws
from samestep.data.seeds import origin, seed_at, seed_host
from samestep.data.share import Cutter, Place, Share, unchanged, with_next
from samestep.data.sketches import trace_of
from samestep.reporting import warn


def stateful_kind(loader: DataLoader) -> type[DataLoader] | None:
    """torchdata's `StatefulDataLoader` class, if the loader is one."""
    kind = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
    return kind if kind is not None and isinstance(loader, kind) else None


def from_web_loader(loader: Any) -> Any:
    """A `DataLoader` for webdataset's `WebLoader`, which is a pipeline that begins with one. Anything else as it is."""
    kind = getattr(sys.modules.get("webdataset"), "WebLoader", None)
    if kind is None or not isinstance(loader, kind):
        return loader
    if len(loader.pipeline) == 1 and loader.repetitions == 1 and not hasattr(loader, "__len__"):
        return loader.pipeline[0]
    return DataLoader(loader, batch_size=None, collate_fn=unchanged)


class Stream(IterableDataset):
    """The user's stream as a stream of shares."""

    def __init__(self, user: DataLoader, cutter: Cutter) -> None:
        self.dataset: Any = user.dataset
        self.batch_size = user.batch_size
        self.collate_fn: Callable[[Any], Any] = user.collate_fn
        self.cutter = cutter
        # The epoch and its two origins. Persistent loader processes see a change only through shared memory.
        self.setting = torch.zeros(3, dtype=torch.int64, device="cpu")
        if user.num_workers:
            self.setting.share_memory_()

    def __iter__(self) -> Iterator[Share]:
        return StreamIterator(self)


class StreamIterator:
    """One process's pass over the stream. `StatefulDataLoader` saves and restores its place."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._epoch, self._order, self._draws = stream.setting.tolist()
        info = get_worker_info()
        self._process, self._processes = (info.id, info.num_workers) if info else (0, 1)
        self._steps = 0
        self._shuffle = Draws()
        if hasattr(stream.dataset, "set_epoch"):
            stream.dataset.set_epoch(self._epoch)
        self._samples: Iterator[Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Share:
        stream, samples = self._stream, self._open()
        batch = self._steps * self._processes + self._process
        seed_host(seed_at(self._order, batch, self._epoch))
        with self._shuffle.watched(batch == 0):
            parts = next(stream.cutter.group(self._batches(samples, batch)), None)
        if parts is None:
            raise StopIteration
        self._steps += 1
        check = fingerprint(parts) if batch == 0 and stream.cutter.shard and stream.cutter.world_size > 1 else 0
        rows = parts if stream.batch_size is None else list(chain.from_iterable(parts))
        trace = trace_of(rows, with_rows=stream.cutter.needs_rows(batch), drawn=self._shuffle.happened)
        seed = seed_at(self._draws, batch, self._epoch)
        load = stream.collate_fn
        if stream.batch_size is None:
            parts, load = [Rows(part) for part in parts], unchanged
        return stream.cutter.take(parts, load, seed, check, trace)._replace(number=batch)

    def state_dict(self) -> dict[str, Any]:
        holders = {"dataset": self._stream.dataset, "iterator": self._samples}
        if self._samples is self._stream.dataset:
            del holders["iterator"]
        states = {name: holder.state_dict() for name, holder in holders.items() if hasattr(holder, "state_dict")}
        return {"steps": self._steps, **copy.deepcopy(states)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "dataset" in state:
            self._stream.dataset.load_state_dict(state["dataset"])
        if "iterator" in state:
            self._open().load_state_dict(state["iterator"])  # type: ignore[attr-defined]
        if state.keys() == {"steps"}:
            for _ in islice(self, state["steps"]):
                pass
        self._steps = state["steps"]

    def _open(self) -> Iterator[Any]:
        if self._samples is None:
            seed_host(seed_at(self._order, self._process, self._epoch, 1))
            with self._shuffle.watched():
                self._samples = iter(self._stream.dataset)
        return self._samples

    def _batches(self, samples: Iterator[Any], number: int) -> Iterator[Any]:
        size = self._stream.batch_size
        if size is None:
            yield from map(self._stream.collate_fn, samples)
            return
        size = self._stream.cutter.batch_size(number, size)
        while (batch := list(islice(samples, size))) and (len(batch) == size or not self._stream.cutter.drop_last):
            yield batch


class Streamed:
    """Reads epochs of a loader over an iterable dataset."""

    def __init__(self, user: DataLoader, cutter: Cutter) -> None:
        self._stream = Stream(user, cutter)
        self._stateful = stateful_kind(user)
        options = {"snapshot_every_n_steps": user.snapshot_every_n_steps} if self._stateful else {}  # type: ignore[attr-defined]
        self._inner: Any = processes.loader_like(user, self._stream, self._stateful or DataLoader, **options)

    def read(self, seed: int, purpose: str, start: Place) -> Iterator[tuple[Share, Place]]:
        """The rest of an epoch: each share, and the place after it. Without a saved state, the start is replayed."""
        if start.ended and start.stream is None:
            return
        setting = start.epoch, origin(seed, f"{purpose} order"), origin(seed, f"{purpose} samples")
        self._stream.setting.copy_(torch.tensor(setting))
        restored = self._stateful is not None and start.stream is not None
        if restored:
            self._inner.load_state_dict(start.stream)
        try:
            shares: Iterator[Share] = islice(processes.start(self._inner), 0 if restored else start.batches, None)
            if start.epoch == start.batches == 0 and self._inner.num_workers > 1:
                shares = _with_split_checked(shares, self._inner.num_workers)
            with_states = ((share, self._inner.state_dict() if self._stateful else None) for share in shares)
            for batches, ((share, state), following) in enumerate(with_next(with_states), start.batches + 1):
                due = None if following is None else following[0].trace.sketch
                yield (
                    share,
                    Place(start.epoch, batches, following is None, stream=state, due=due, number=share.number + 1),
                )
        finally:
            if self._stateful and not self._inner.persistent_workers:
                self._inner.load_state_dict({})  # It holds on to its iterator, and so to its processes.


def _with_split_checked(shares: Iterator[Share], processes: int) -> Iterator[Share]:
    """`shares`, with a warning if the loader processes, which take turns, all read the same samples."""
    sketches = []
    for share in islice(shares, processes + 1):
        sketches.append(share.trace.sketch)
        # The last of these must differ, since a stream whose sketches never change says nothing of its processes.
        if len(sketches) > processes and sketches[0] == sketches[1] != sketches[-1]:
            warn(
                f"each of the {processes} loader processes reads the whole stream, so every sample comes {processes} "
                "times: split it in __iter__ by torch.utils.data.get_worker_info(), or set num_workers=1"
            )
        yield share
    yield from shares
