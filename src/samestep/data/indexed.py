"""Shares of a map-style dataset: every worker runs the user's sampler, and fetches only its own samples."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from samestep.data import processes
from samestep.data.batches import Rows, fingerprint
from samestep.data.draws import Draws
from samestep.data.holdings import length_of
from samestep.data.seeds import origin, seed_at, seed_host
from samestep.data.share import Cutter, Place, Share, unchanged, with_next
from samestep.data.sketches import Trace, trace_of
from samestep.reporting import warn

_DRAW_ONCE = (BatchSampler, RandomSampler, SequentialSampler)  # at the start of an epoch, if at all


def samplers_of(loader: DataLoader) -> list[Any]:
    """The loader's samplers and those that they wrap."""
    found: list[Any] = []
    for sampler in (loader.batch_sampler, loader.sampler):
        while sampler is not None and not any(sampler is other for other in found):
            found.append(sampler)
            sampler = getattr(sampler, "sampler", None)
    return found


def generators_of(loader: DataLoader) -> list[torch.Generator]:
    """The generators that the user gave the loader's samplers."""
    found = (getattr(sampler, "generator", None) for sampler in samplers_of(loader))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


class Task(NamedTuple):
    """One step's indices, on their way to whichever process fetches them."""

    parts: list[Any]
    seed: int
    after: Place
    trace: Trace


@dataclass
class Fetcher:
    """Turns a task into a share, in this process or in a loader process."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    cutter: Cutter

    def __getitem__(self, task: Task) -> tuple[Share, Place]:
        check = task.after.fingerprint or 0
        if self.batched:
            return self.cutter.take(task.parts, self._fetch, task.seed, check, task.trace, are_indices=True), task.after
        seed_host(seed_at(task.seed, 0, 0, 0 if self.cutter.shard else self.cutter.rank))
        parts = [Rows(self.collate_fn(self.dataset[index])) for index in task.parts]
        return self.cutter.take(parts, unchanged, task.seed, check, task.trace), task.after

    def _fetch(self, indices: list[Any]) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            return self.collate_fn(self.dataset.__getitems__(indices))
        return self.collate_fn([self.dataset[index] for index in indices])


class Tasks:
    """The sampler of our inner loader: the tasks of the epoch that was opened last."""

    def __init__(self) -> None:
        self.pending: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.pending


class Indexed:
    """Reads epochs of a map-style loader."""

    def __init__(self, user: DataLoader, cutter: Cutter, generator_seeds: list[int]) -> None:
        self._user = user
        self._generator_seeds = generator_seeds
        self._fetcher = Fetcher(user.dataset, user.collate_fn, user.batch_sampler is not None, cutter)
        self._tasks = Tasks()
        self._inner = processes.loader_like(user, self._fetcher, sampler=self._tasks)

    def read(self, seed: int, purpose: str, start: Place) -> Iterator[tuple[Share, Place]]:
        """The rest of an epoch: each share, and the place after it."""
        tasks = _tasks(self._user, self._fetcher.cutter, list(self._generator_seeds), seed, purpose, start)
        if not self._user.num_workers and not self._user.pin_memory:
            return map(self._fetcher.__getitem__, tasks)
        self._tasks.pending = processes.with_signals_let_through(tasks) if self._user.num_workers else tasks
        return processes.start(self._inner)


def _tasks(
    user: DataLoader, cutter: Cutter, generator_seeds: list[int], seed: int, purpose: str, start: Place
) -> Iterator[Task]:
    order = Draws()
    length = length_of(user.dataset) if start.length is None else start.length
    batches = _batches(user, cutter, length)
    steps = cutter.group(_sample(user, batches, generator_seeds, origin(seed, f"{purpose} order"), start.epoch, order))
    if start.batches:
        passed = next(islice(steps, start.batches - 1, None), None)
        if start.fingerprint is not None and (passed is None or fingerprint(passed) != start.fingerprint):
            warn(
                f"the sampler gives epoch {start.epoch} another order than before, so the run goes on with other "
                "batches than it would have: let it draw only from torch's, NumPy's or Python's global generator, "
                "or seed its own in a set_epoch method"
            )

    def traced(parts: list[Any], batch: int) -> tuple[list[Any], Trace]:
        # With batch_size=None, a sampler may yield whole batches of indices.
        indices = list(chain.from_iterable(part if type(part) is list else [part] for part in parts))
        return parts, trace_of(indices, with_rows=cutter.needs_rows(batch), drawn=order.happened)

    draws = origin(seed, f"{purpose} samples")
    for batch, ((parts, trace), following) in enumerate(
        with_next(map(traced, steps, count(start.batches))), start.batches
    ):
        due = None if following is None else following[1].sketch
        after = Place(start.epoch, batch + 1, following is None, fingerprint(parts), due=due, length=length)
        yield Task(parts, seed_at(draws, batch, start.epoch), after, trace)


def _sample(
    user: DataLoader, batches: Iterator[Any], generator_seeds: list[int], start: int, epoch: int, order: Draws
) -> Iterator[Any]:
    """The user's batches of indices. A sampler may draw at any yield, so each one has its own seed."""
    samplers = samplers_of(user)
    for sampler in samplers:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    generators = list(zip(generators_of(user), generator_seeds, strict=True))
    draws_once = all(type(sampler) in _DRAW_ONCE for sampler in samplers) and not generators
    for drawn in count():
        if drawn == 0 or not draws_once:
            seed_host(seed_at(start, drawn, epoch))
        states = [generator.get_state() for generator, _ in generators]
        for generator, generator_seed in generators:
            generator.manual_seed(seed_at(generator_seed, drawn, epoch))
        with order.watched(drawn == 0):
            found = list(islice(batches, 1))
        for (generator, _), state in zip(generators, states, strict=True):
            generator.set_state(state)
        if not found:
            return
        yield found[0]


def _batches(user: DataLoader, cutter: Cutter, length: int | None) -> Iterator[Any]:
    if user.batch_sampler is None:
        yield from _of_length(user.sampler, user.dataset, length)
        return
    batcher: Any = user.batch_sampler
    if type(batcher) is BatchSampler or cutter.sizes:
        sampled = iter(_of_length(batcher.sampler, user.dataset, length))
        for drawn in count():
            size = cutter.batch_size(drawn // cutter.parts, batcher.batch_size)
            if len(batch := list(islice(sampled, size))) < (size if batcher.drop_last else 1):
                return
            yield batch
    for indices in user.batch_sampler:
        # A copy, since a sampler may refill one list while we read ahead.
        if listed := indices.tolist() if hasattr(indices, "tolist") else list(indices):
            yield listed


def _of_length(sampler: Any, dataset: Any, length: int | None) -> Any:
    """One of torch's samplers over the first `length` samples, so that it repeats itself though the dataset grows."""
    if length is not None and type(sampler) in (RandomSampler, SequentialSampler) and sampler.data_source is dataset:
        sampler = copy.copy(sampler)
        sampler.data_source = range(length)
    return sampler
