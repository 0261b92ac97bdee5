"""The loader that `Engine.prepare_data_loader` returns."""

import inspect
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch.optim.swa_utils import update_bn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset

from samestep.data.batches import fingerprint
from samestep.data.history import History, with_due_checked
from samestep.data.holdings import Holdings, length_of
from samestep.data.indexed import Indexed, generators_of, samplers_of
from samestep.data.plain import Clock, PlainEpoch, PlainEpochs
from samestep.data.probe import Probe, probe_all, warn_if_datasets_differ
from samestep.data.seeds import Generators
from samestep.data.share import Cutter, MicroBatch, Pieces, Place, Share, with_next
from samestep.data.streams import Streamed, stateful_kind
from samestep.data.transfer import Copy, has_streams, prefetched, to_device
from samestep.data.uneven import NEXT_BATCH, aligned
from samestep.reporting import listing, warn
from samestep.torch_private import LOADER_HOOKS
from samestep.workers import Workers


def choose_cutter(
    loader: DataLoader,
    workers: Workers,
    micro_batch_size: int | None,
    batch_size_is: str,
    shard: bool | None,
    multiple_of: int = 1,
    lockstep: bool = False,
) -> Cutter:
    """Checks the arguments of `prepare_data_loader`, and settles how this worker takes its share."""
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"prepare_data_loader needs a torch DataLoader, not {type(loader).__name__}: wrap the data in one"
        )
    if type(loader).__iter__ is not (stateful_kind(loader) or DataLoader).__iter__:
        raise TypeError(
            f"{type(loader).__name__} has its own __iter__, which a prepared loader would bypass: "
            "move that work into the dataset, the collate_fn or the loop, and pass a plain DataLoader"
        )
    _warn_of_bypassed_hooks(loader)
    if batch_size_is not in ("global", "per_worker"):
        raise ValueError(f"batch_size_is={batch_size_is!r} is unknown: use 'global' or 'per_worker'")
    if micro_batch_size is not None and (type(micro_batch_size) is not int or micro_batch_size < 1):
        raise ValueError(f"micro_batch_size={micro_batch_size!r} must be a whole number of samples, at least 1")
    if type(multiple_of) is not int or multiple_of < 1:
        raise ValueError(f"multiple_of={multiple_of!r} must be a whole number of samples, at least 1")
    if micro_batch_size is not None and micro_batch_size % multiple_of:
        raise ValueError(f"micro_batch_size={micro_batch_size} must be a multiple of multiple_of={multiple_of}")
    distributed = any(isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in samplers_of(loader))
    if shard and distributed:
        raise ValueError("shard=True would split what the DistributedSampler has split already: drop one of the two")
    if shard is None and workers.world_size > 1 and isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            "on several workers an iterable dataset needs shard=: True if every worker reads the same stream and "
            "should keep its part, False if the dataset gives each worker other samples by itself"
        )
    if loader.num_workers and not getattr(loader, "in_order", True):
        warn("in_order=False is ignored: workers must agree on the order of batches")
    shard = not distributed if shard is None else shard
    per_worker = batch_size_is == "per_worker"
    return Cutter(
        workers.rank,
        workers.world_size,
        micro_batch_size,
        shard,
        per_worker,
        loader.drop_last,
        fills=lockstep,
        multiple_of=multiple_of,
        lockstep=lockstep,
    )


def _warn_of_bypassed_hooks(loader: DataLoader) -> None:
    base = stateful_kind(loader) or DataLoader
    own = [name for name in LOADER_HOOKS if inspect.getattr_static(loader, name) is not getattr(base, name)]
    # With filter_per_worker, torch_geometric's loaders do in their collate_fn what their iterator would.
    if own and not getattr(loader, "filter_per_worker", False):
        warn(
            f"{type(loader).__name__} has its own {listing(own)}, which a prepared loader bypasses, so the batches "
            "lack whatever that does: move its work into the dataset, the sampler or the collate_fn, and pass a plain "
            "DataLoader. For torch_geometric's loaders, pass filter_per_worker=True"
        )


@dataclass
class _Common:
    """What the loaders of one engine know of each other."""

    clock: Clock = field(default_factory=Clock)
    histories: weakref.WeakSet[History] = field(default_factory=weakref.WeakSet)


_COMMON: weakref.WeakKeyDictionary[Generators, _Common] = weakref.WeakKeyDictionary()


class Loader:
    """Gives each worker its share of the user's batches. Other attributes are those of the user's `DataLoader`.

    Training (`Engine.steps`) and plain loops keep separate places, so a look at the data never moves the training.
    """

    def __init__(
        self,
        user: DataLoader,
        name: str,
        cutter: Cutter,
        workers: Workers,
        generators: Generators,
        visit: Callable[[MicroBatch, float], AbstractContextManager[None]],
        *,
        device: torch.device | None,
        prefetch: bool,
        several_models: Callable[[], bool],
    ) -> None:
        self.user = user
        self.name = name
        self.cutter = cutter
        self.place = Place()
        self.plain_epochs = 0
        common = _COMMON.setdefault(generators, _Common())
        self._clock, self._plain = common.clock, PlainEpochs(name, common.clock)
        self._restored = False
        self._size: int | None = None  # from `set_batch_size`
        self._first_length = length_of(user.dataset)
        self._stored_length: int | None = None  # of a dataset that had grown, until the resumed run first reads it
        self._has_grown = False
        self._workers, self._generators, self._visit = workers, generators, visit
        self._device = device
        self._prefetch = prefetch and device is not None and has_streams(device)
        seeds = [generator.initial_seed() for generator in generators_of(user)]
        self._generator_seeds = workers.broadcast("engine.prepare_data_loader", seeds)
        self._cutters = {"steps": cutter, "plain": replace(cutter, fills=True)}  # for each kind of loop
        self._sources: dict[str, tuple[Cutter, Indexed | Streamed]] = {}
        self._subset = _subset_fingerprint(user.dataset)
        self._streamed = isinstance(user.dataset, IterableDataset)
        self._holdings = Holdings.of(user.dataset)
        self._history = History(user, name, self._holdings, common.histories, several_models)
        self._probes: list[Probe] = []
        own = length_of(user), length_of(_batched_by(user)), self._holdings
        batches, samples, holdings = zip(*workers.exchange("engine.prepare_data_loader", own), strict=True)
        # Where each worker has batches of its own, the one with the most sets the length of an epoch.
        self._most_batches, self._most_samples = (
            None if cutter.shard or None in lengths else max(lengths) for lengths in (batches, samples)
        )
        if workers.world_size > 1 and not self._streamed and (cutter.shard or self._check_distributed_sampler()):
            warn_if_datasets_differ(user.dataset, list(holdings), workers, name)

    def __len__(self) -> int:
        """The steps in a whole epoch, at the batch size that is in force."""
        return self._steps_for(self._size)

    def __getattr__(self, name: str) -> Any:
        if name == "user":
            raise AttributeError(name)
        return getattr(self.user, name)

    def __iter__(self) -> Iterator[Any]:
        """This worker's share of each batch of a new epoch, or a filler where it has none."""
        if self.cutter.micro_batch_size is not None:
            raise TypeError(
                "a loader with micro_batch_size gives steps, not batches: "
                "write `for step in engine.steps(loader): for batch in step: ...`"
            )
        frame = inspect.currentframe()
        caller = frame.f_back.f_code if frame and frame.f_back else None
        if caller is inspect.unwrap(update_bn).__code__ and self._workers.world_size > 1:
            return self._whole_batches()
        return self._plain_epoch(self._plain.make(bool(caller and caller.co_flags & inspect.CO_GENERATOR)))

    @property
    def batch_size(self) -> int | None:
        return self._size or self.user.batch_size

    def set_batch_size(self, batch_size: int) -> None:
        """Replaces the `DataLoader`'s `batch_size` from the next step on, at the same place in the data.

        All workers call it together. Checkpoints keep it. Setting the size that is in force costs nothing.
        """
        if _batched_by(self.user) is None:
            raise ValueError(
                f"set_batch_size cannot change loader {self.name!r}, whose batches are made by its own batch sampler "
                "or dataset: let the DataLoader make them, with batch_size=, or change your own between epochs"
            )
        if type(batch_size) is int and batch_size == self.batch_size:
            return
        sizes = self._workers.exchange("loader.set_batch_size", batch_size)
        if bad := [size for size in sizes if not (hasattr(size, "__index__") and size >= 1)]:
            raise ValueError(f"batch_size={bad[0]!r} must be a whole number of samples, at least 1")
        if len(set(map(int, sizes))) > 1:
            raise ValueError(
                f"the workers set loader {self.name!r} to the batch sizes {sizes}: give all the same, from step.index "
                "or from a value that they share"
            )
        self._size = int(batch_size)

    def steps_left(self, epochs: int) -> int:
        """Until the training has had `epochs`, if the batch size stays as it is."""
        place = self.place
        later = (epochs - place.epoch - 1) * len(self)
        if place.ended:
            return later
        if self._size is None:
            return later + len(self) - place.batches
        changes = [[0, _own_batch_size(self.user)], *(place.sizes or []), [place.number or place.batches, 0]]
        read = sum((stop - start) * size for (start, size), (stop, _) in pairwise(changes)) * self.cutter.parts
        return later + max(self._steps_for(self._size, read), 1)

    def check_bitwise(self) -> None:
        """Refuses to train where the micro-batches would depend on the number of workers."""
        if self.cutter.micro_batch_size is None:
            size = self._batch_size() or "the batch size"
            raise ValueError(f"bitwise=True needs micro_batch_size: pass a divisor of {size} to prepare_data_loader")
        if self.cutter.world_size > 1 and (self.cutter.per_worker or not self.cutter.shard):
            warn(
                "with batch_size_is='per_worker' or shard=False the batches depend on the number of workers, so "
                f"bitwise=True gives the same bits only on {self.cutter.world_size}"
                + ("" if self.cutter.shard else ", and with this strategy")
            )

    def deal(self, fills: bool, in_rounds: bool, is_recorded: bool) -> None:
        """Sets whether a worker with no micro-batch in a step gets a filler, and how micro-batches are dealt."""
        fills = fills or self.cutter.lockstep
        self._cutters["steps"] = replace(self.cutter, fills=fills, in_rounds=in_rounds, is_recorded=is_recorded)

    def follow(self, pieces: Pieces) -> None:
        """From the next share on, cuts as the first loader of a tuple has."""
        cutter = self._cutters["steps"]
        if self._streamed and cutter.like not in ((), pieces) and not stateful_kind(self.user):
            warn(
                f"whenever the first loader's batches change size, the stream of loader {self.name!r} is read again "
                "up to its place, which takes ever longer: give the first loader drop_last=True"
            )
        self._cutters["steps"] = replace(cutter, like=pieces)

    def training_epoch(self, position: int = 0) -> Iterator[tuple[Share, Place]]:
        """The shares from `place` to the end of its epoch, or of the next, each with the place after it.

        Each `position` in a tuple of loaders has an order of its own.
        """
        # The order must not depend on which other loaders were prepared, as a default name does.
        purpose = f"steps {position}" if position else "steps"
        if self.place.ended and self._restored:
            # Reaching the end once more brings a sampler or stream to where the unbroken run left it.
            for _ in self._read("steps", purpose, self.place):
                break
        self._restored = False
        start = Place(self.place.epoch + 1) if self.place.ended else self.place
        return self._training_shares(purpose, start, self._clock if position == 0 else Clock())

    def evaluation(self, fills: bool, fingerprints: list[int]) -> Generator[tuple[MicroBatch, Any], None, None]:
        """This worker's micro-batches of all the data, with the same draws at every call. It moves no place.

        With `fills`, fillers make them equally many on all workers. `fingerprints` gets each global batch's.
        """
        self._warn_if_padded()
        cutter = self._cutters["evaluation"] = replace(self.cutter, fills=fills or self.cutter.lockstep)
        # Not the engine's own object, which would leave the putting back to a plain loop around this one.
        generators = Generators(self._generators.seed, self._workers.devices)
        with generators.borrowed():
            for share, after in self._read("evaluation", "evaluation", Place()):
                fingerprints.append(share.fingerprint)
                missing = max(share.counts) - len(share.sizes) if cutter.fills else 0
                sizes, first = share.sizes + [0] * missing, sum(share.counts[: cutter.rank])
                batches = self.on_device(share.micro_batches + (share.micro_batches[:1] or share.filler) * missing)
                for number, (size, batch) in enumerate(zip(sizes, batches, strict=True)):
                    generators.visit("evaluation", after.batches, 0, first + number)
                    record = MicroBatch(share, size, first + number, size == 0, is_last=False, is_evaluated=True)
                    with self._visit(record, 1):
                        yield record, batch

    def on_device(self, micro_batches: list[Any]) -> Iterator[Any]:
        if self._device is None:
            return iter(micro_batches)
        if self._prefetch:
            return prefetched(micro_batches, self._device)
        return (to_device(micro_batch, self._device) for micro_batch in micro_batches)

    def _training_shares(self, purpose: str, start: Place, clock: Clock) -> Iterator[tuple[Share, Place]]:
        try:
            for share, place in self._read("steps", purpose, start):
                if place.batches == 1:
                    self._history.epoch_begins(place.epoch, share.trace)
                    if place.epoch == 0 and purpose == "steps":
                        self._warn_if_idle(share)
                clock.steps_begun += 1
                clock.in_step = True
                yield share, place
        finally:
            clock.in_step = False

    def _whole_batches(self) -> Iterator[Any]:
        """For torch's `update_bn`, whose statistics nothing would merge: all workers compute those of one process."""
        if self.cutter.shard:
            self._cutters["whole"] = replace(self.cutter, rank=0, world_size=1)
        else:
            warn(
                f"update_bn gives each worker the statistics of its own part of loader {self.name!r}: pass it a "
                "DataLoader over all the data"
            )
        yield from self._plain_epoch(self._plain.make(False), "whole" if self.cutter.shard else "plain")

    def _plain_epoch(self, epoch: PlainEpoch, loop: str = "plain") -> Iterator[Any]:
        start = self._plain.start(epoch) or Place(self.plain_epochs)
        self.plain_epochs = start.epoch + 1
        rank = self._cutters[loop].rank
        with self._generators.borrowed():
            try:
                for share, after in self._read(loop, f"plain {self.name}", start):
                    self._plain.advance(epoch, after)
                    (batch,) = self.on_device(share.micro_batches or share.filler)
                    place = sum(share.counts[:rank])
                    self._generators.visit(f"plain {self.name}", after.batches, start.epoch, place)
                    micro_batch = MicroBatch(share, sum(share.sizes), place, not share.sizes, is_last=True)
                    with self._visit(micro_batch, self._batch_size() or 1):
                        yield batch
            finally:
                self._plain.end(epoch)

    def _source(self, loop: str, cutter: Cutter) -> Indexed | Streamed:
        """It is kept for as long as the cut stays the same, and so are its persistent loader processes."""
        if loop not in self._sources or self._sources[loop][0] != cutter:
            user, seeds = self.user, self._generator_seeds
            self._sources[loop] = cutter, Streamed(user, cutter) if self._streamed else Indexed(user, cutter, seeds)
        return self._sources[loop][1]

    def _read(self, loop: str, purpose: str, start: Place) -> Iterator[tuple[Share, Place]]:
        """The rest of an epoch. When the size or the cut changes, it drops what was read ahead, as a resume would."""
        self._check_stored_length()
        while True:
            asked = self._size, self._cutters[loop]
            with closing(self._resized(loop, purpose, start)) as shares:
                for share, start in shares:
                    yield share, start
                    if asked != (self._size, self._cutters[loop]) and not start.ended:
                        break
                else:
                    break
        if start.batches == 0:
            raise ValueError(
                f"loader {self.name!r} gave no batch in epoch {start.epoch}: its dataset is empty, has fewer samples "
                "than a batch with drop_last=True, or can be read only once"
            )

    def _resized(self, loop: str, purpose: str, start: Place) -> Generator[tuple[Share, Place], None, None]:
        """The rest of an epoch, at the batch size that is in force."""
        sizes = start.sizes or []
        if self._size not in (None, sizes[-1][1] if sizes else _own_batch_size(self.user)) and not start.ended:
            if self._streamed and start.batches:
                next(self._open(loop, purpose, start), None)  # Only the old size shows whether it repeats itself.
            sizes = [*sizes, [start.number or start.batches, self._size]]
            filled = start.batches == 0
            for item in self._open(loop, purpose, start._replace(sizes=sizes, due=None)):
                filled = True
                yield item
            if filled:
                return
            # With drop_last, the rest fills no batch of the new size. But the latest step did not end the epoch.
        yield from self._open(loop, purpose, start)

    def _open(self, loop: str, purpose: str, start: Place) -> Iterator[tuple[Share, Place]]:
        cutter = replace(self._cutters[loop], sizes=start.sizes)
        shares = self._source(loop, cutter).read(self._generators.seed, purpose, start)
        shares = with_due_checked(shares, start, self.name)
        if not cutter.shard and not cutter.like:
            shares = aligned(shares, start, self._workers, cutter, self._same_dataset)
        if self._prefetch:
            shares = (item for item, _ in with_next(map(self._start_copy, shares)))
        return ((share, place._replace(sizes=start.sizes)) for share, place in shares)

    def _steps_for(self, size: int | None, read: int = 0) -> int:
        """The steps in an epoch at `size`, or at the `DataLoader`'s own, that come after `read` samples."""
        if size is None:
            batches = self._most_batches or len(self.user)
        else:
            samples = (self._most_samples or len(_batched_by(self.user))) - read
            drops = getattr(self.user.batch_sampler, "drop_last", False)
            batches = samples // size if drops else -(-samples // size)
        return batches // self.cutter.parts if self.cutter.drop_last else -(-batches // self.cutter.parts)

    def _check_stored_length(self) -> None:
        now = length_of(self.user.dataset) or 0
        if self._stored_length is not None and now < self._stored_length:
            raise ValueError(
                f"the dataset of loader {self.name!r} had grown to {self._stored_length} samples in the stored run, "
                f"and has {now} now: give it state_dict and load_state_dict, and put it in extra"
            )
        self._stored_length = None

    def _check_distributed_sampler(self) -> bool:
        """Whether all workers have a `DistributedSampler` that is meant to split one dataset over them."""
        sampler = next((each for each in samplers_of(self.user) if isinstance(each, DistributedSampler)), None)
        own = None
        if sampler is not None and sampler.num_replicas >= self._workers.world_size:
            own = sampler.num_replicas, sampler.seed if sampler.shuffle else None
        everyone = self._workers.exchange("engine.prepare_data_loader", own)
        if own is None or None in everyone:
            return False
        if len(set(everyone)) > 1 or own[0] > self._workers.world_size:
            warn(
                f"in loader {self.name!r}, the workers' DistributedSamplers have (num_replicas, seed) of "
                f"{listing(everyone)}, so samples would be lost or repeated: give all the same seed, and "
                f"num_replicas={self._workers.world_size}"
            )
        return True

    def _same_dataset(self, rank: int, other: int) -> bool:
        """Whether two workers that read the same rows get the same samples: an index says nothing by itself."""
        if self._streamed:
            return True
        self._probes = self._probes or probe_all(self.user.dataset, self._holdings, self._workers, NEXT_BATCH)
        return self._probes[rank].matches(self._probes[other])

    def _warn_if_idle(self, share: Share) -> None:
        if self.cutter.shard and self._batch_size() and not all(share.counts) and self._workers.is_main:
            warn(
                f"{share.counts.count(0)} of {len(share.counts)} workers have nothing to do: a batch of "
                f"{share.samples} makes only {sum(share.counts)} micro-batches. Lower micro_batch_size, or use "
                "fewer workers"
            )

    def _warn_if_padded(self) -> None:
        for sampler in samplers_of(self.user):
            samples = length_of(self.user.dataset)
            if isinstance(sampler, DistributedSampler) and sampler.total_size != samples:
                warn(
                    f"the DistributedSampler of loader {self.name!r} makes {sampler.total_size} samples of {samples}, "
                    "so the means are not the data set's: leave it out, and the prepared loader shares the samples out"
                )

    def _start_copy(self, item: tuple[Share, Place]) -> tuple[Share, Place]:
        share, place = item
        assert self._device is not None
        ahead = [Copy(micro_batch, self._device) for micro_batch in share.micro_batches[:1]]
        return share._replace(micro_batches=ahead + share.micro_batches[1:]), place

    def _batch_size(self) -> int | None:
        """The global one that the `DataLoader` was built with."""
        if (size := _own_batch_size(self.user)) is None:
            return None
        return size * (self.cutter.parts if self.cutter.shard else self.cutter.world_size)

    @property
    def per_worker(self) -> bool:
        """Whether the saved place is each worker's own."""
        return not self.cutter.shard and (self.place != Place() or self._plain.unfinished() is not None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "place": self.place._asdict(),
            "plain_epochs": self.plain_epochs,
            **self._plain.state_dict(),
            "generator_seeds": self._generator_seeds,
            "layout": self._layout(),
            "subset": self._subset,
            "tables": self._holdings.tables,
            "history": self._history.state_dict(self.place),
            "batch_size": self._size,
            "grown": self._has_grown or (not self._streamed and length_of(self.user.dataset) != self._first_length),
        }

    def check_state(self, state: dict[str, Any]) -> None:
        if Place(**state["place"]) == Place() and state["plain_place"] is None:
            return  # Nothing had been read that a change could invalidate.
        for what, now in self._layout().items():
            if (stored := ({"multiple_of": 1} | state["layout"]).get(what)) == now:
                continue
            if state.get("grown") and what in ("dataset length", "steps per epoch"):
                continue  # `extra` may be about to fill it.
            change = f"loader {self.name!r} had {what} {stored} in the checkpoint, and has {now} now"
            if what in ("micro_batch_size", "multiple_of"):
                warn(f"{change}: dropout, augmentation and BatchNorm will differ from here on")
            else:
                raise ValueError(f"{change}: go back to {stored}, or start a new run from load(path, models_only=True)")
        if state["subset"] != self._subset:
            raise ValueError(
                f"loader {self.name!r} reads another Subset of its dataset than the stored run did: split it under the "
                "stored run's seed, which `samestep inspect` shows, by giving that to Engine"
            )
        # A stream is judged by the batch that is due, and a dataset with a state may be about to get its data back.
        fixed = not self._streamed and not hasattr(self.user.dataset, "state_dict") and not state.get("grown")
        if fixed and (changed := self._holdings.changed_tables(state.get("tables", {}))):
            warn(
                f"loader {self.name!r} has other data in {listing(changed)} than the stored run had, so the run goes "
                "on with other batches than it would have: build the dataset alike at every start, from sorted lists "
                "of files and under a fixed seed"
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.place = Place(**state["place"])
        self.plain_epochs = state["plain_epochs"]
        self._plain.load_state_dict(state)
        self._history.load_state_dict(state.get("history", {}), self.place)
        if len(state["generator_seeds"]) == len(self._generator_seeds):
            self._generator_seeds[:] = state["generator_seeds"]
        self._size, self._has_grown = state.get("batch_size", self._size), state.get("grown", False)
        self._stored_length = state["layout"]["dataset length"] if self._has_grown else None
        self._restored = True

    def _layout(self) -> dict[str, Any]:
        """What must stay the same for a count of global batches to name the same place."""
        steps = None
        with suppress(TypeError, NotImplementedError):
            steps = self._batch_size() and self._steps_for(None)
        return {
            "global batch size": self._batch_size(),
            "dataset length": length_of(self.user.dataset),
            # A batch sampler with no fixed size, such as one that buckets by length, may vary in length by epoch.
            "steps per epoch": steps,
            "num_workers": self.user.num_workers if self._streamed else None,
            "micro_batch_size": self.cutter.micro_batch_size,
            "multiple_of": self.cutter.multiple_of,
        }


def _own_batch_size(user: DataLoader) -> Any:
    size = user.batch_size or getattr(user.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _batched_by(user: DataLoader) -> Any:
    """The stream or the sampler that torch makes batches of, or `None` if the user's own code makes them."""
    batcher: Any = user.batch_sampler
    if user.batch_size is None and type(batcher) is not BatchSampler:
        return None
    return user.dataset if isinstance(user.dataset, IterableDataset) else batcher.sampler


def _subset_fingerprint(dataset: Any) -> int:
    """Tells one `random_split` from another, which has the same length."""
    if not isinstance(dataset, Subset):
        return 0
    indices = dataset.indices
    return fingerprint(repr(indices) if isinstance(indices, range) else indices, _subset_fingerprint(dataset.dataset))
