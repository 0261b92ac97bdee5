"""Workers that hold different data, or that do the same work, are told. Correct programs hear nothing."""

import itertools
import os
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler, IterableDataset, Subset
from torch.utils.data import TensorDataset as Tensors

import samestep
from tests.data.loading import train, warnings_of

OTHER_SAMPLES = "the dataset of worker 1 has other samples than worker 0's"
DISAGREE = "the workers disagree on what this batch holds"
TWICE = "two workers read the same samples"
MODULE_GENERATOR = np.random.default_rng(0)


def rank():
    return dist.get_rank()


class Computed(Dataset):
    """Its samples are `sample(self, index)`, and it holds whatever else it is given."""

    def __init__(self, sample, **held):
        self.sample = sample
        vars(self).update(held)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.sample(self, index)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Utterance:
    """As lhotse's cuts: the sampler yields it, and the dataset loads it."""

    def __init__(self, name):
        self.name, self.process, self.audio = name, os.getpid(), None


class Slotted:
    __slots__ = ("_name", "audio")

    def __init__(self, name):
        self._name = name


class Utterances:
    def __init__(self, items):
        self.data = items


class Loads(Dataset):
    def __getitem__(self, item):
        item.audio = torch.rand(3)
        return 0


def objects(kind, numbers, sets=False):
    items = [kind(f"u{number}") for number in numbers]
    if sets:
        return DataLoader(Loads(), None, sampler=[Utterances(items[i : i + 4]) for i in range(0, len(items), 4)])
    return DataLoader(Loads(), 4, sampler=items)


def shuffled(dataset):
    return DataLoader(dataset, 4, shuffle=True, collate_fn=list)


def stream(rows, batch_size=4):
    return DataLoader(Stream(rows), batch_size, collate_fn=None if batch_size is None else list)


def jitter(self, index):
    return index + self.generator.random(), index % 3


def decoded_once(self, index):
    return self.decoded.setdefault(index, torch.full((3,), index))


def table(**columns):
    import datasets

    return datasets.Dataset.from_dict(columns)


def with_distributed_sampler(dataset, **options):
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset, **options))


SPLIT, OWN = {"shard": True}, {"shard": False}
CASES = {
    # Different data where one dataset is expected.
    "rows split by rank": (lambda: shuffled(Tensors(torch.arange(48)[rank() :: 2])), {}, OTHER_SAMPLES),
    "a Subset by rank": (lambda: shuffled(Subset(range(48), range(rank(), 48, 2))), {}, OTHER_SAMPLES),
    "files in another order": (lambda: shuffled(sorted(map(str, range(24)), reverse=rank() > 0)), {}, OTHER_SAMPLES),
    "an offset": (lambda: shuffled(Computed(lambda s, i: s.start + i, start=24 * rank())), {}, OTHER_SAMPLES),
    "the rank at each fetch": (lambda: shuffled(Computed(lambda s, i: 2 * i + dist.get_rank())), {}, OTHER_SAMPLES),
    "one part of two": (lambda: shuffled(ConcatDataset([range(12), [rank()] * 12])), {}, OTHER_SAMPLES),
    "behind augmentation": (
        lambda: shuffled(Computed(lambda s, i: s.x[i] + np.random.default_rng().random(), x=np.arange(24) + rank())),
        {},
        OTHER_SAMPLES,
    ),
    "a Hugging Face shard": (lambda: shuffled(table(x=list(range(48))).shard(2, rank())), {}, OTHER_SAMPLES),
    "split twice": (lambda: with_distributed_sampler(range(rank(), 48, 2)), {}, OTHER_SAMPLES),
    "a sampler seeded by rank": (lambda: with_distributed_sampler(range(24), seed=rank()), {}, "(2, 0), (2, 1)"),
    "too many replicas": (lambda: with_distributed_sampler(range(24), num_replicas=4), {}, "num_replicas=2"),
    "other lengths": (lambda: DataLoader(range(24 + rank()), 4, sampler=range(24)), {}, "lengths [24, 25]"),
    "objects by rank": (lambda: objects(Utterance, range(rank(), 48, 2)), {}, DISAGREE),
    "objects with slots by rank": (lambda: objects(Slotted, range(rank(), 48, 2)), {}, DISAGREE),
    "sets of objects by rank": (lambda: objects(Utterance, range(rank(), 48, 2), sets=True), {}, DISAGREE),
    "a stream with one other row": (lambda: stream([*range(17), 17 + rank(), 30, 31]), SPLIT, DISAGREE),
    "a stream of objects by rank": (lambda: stream([Utterance(2 * i + rank()) for i in range(8)]), SPLIT, DISAGREE),
    # The same work.
    "an unsplit stream": (lambda: stream([{"x": torch.rand(5)} for _ in range(24)]), OWN, TWICE),
    "an unsplit stream of batches": (lambda: stream(torch.rand(3, 4, 2), None), OWN, TWICE),
    "an unsplit stream, shuffled by rank": (lambda: stream(random.Random(rank()).sample(range(24), 24)), OWN, TWICE),
    "an unsplit stream of images": (lambda: stream([Image.new("L", (9, 9), i) for i in range(8)]), OWN, TWICE),
    "unsplit loader processes": (lambda: DataLoader(Stream(range(8)), 4, num_workers=2), SPLIT, "comes 2 times"),
    "an unsplit dataset": (lambda: shuffled(Computed(lambda s, i: i + random.random(), rank=rank())), OWN, TWICE),
    "a sampler that has rank 0 everywhere": (lambda: with_distributed_sampler(range(24), rank=0), {}, TWICE),
    # Correct programs.
    "an unseeded generator": (lambda: shuffled(Computed(jitter, generator=random.Random(), rank=rank())), {}, None),
    "a new generator for each sample": (
        lambda: shuffled(Computed(lambda s, i: (i, np.random.default_rng().random() < 0.5), rank=rank())),
        {},
        None,
    ),
    "lazy decoding": (lambda: shuffled(Computed(decoded_once, decoded={}, root=f"/disk{rank()}")), {}, None),
    "a scratch buffer": (lambda: shuffled(Computed(lambda s, i: i, scratch=np.full(24, rank()))), {}, None),
    "the process in each sample": (lambda: shuffled(Computed(lambda s, i: (i, s.pid), pid=os.getpid())), {}, None),
    "a Hugging Face dataset": (
        lambda: shuffled(
            table(x=list(range(24))).shuffle(0).with_transform(partial(lambda process, rows: rows, os.getpid()))
        ),
        {},
        None,
    ),
    "objects that are loaded on use": (lambda: objects(Utterance, range(24)), {}, None),
    "a stream of objects": (lambda: stream([Utterance(i) for i in range(24)]), SPLIT, None),
    "a split stream": (lambda: stream(range(rank(), 64, 2)), OWN, None),
    "a split stream that shows only labels": (lambda: stream([(object(), i // 8) for i in range(48)]), OWN, None),
    "a dataset for each worker": (lambda: shuffled(Tensors(torch.arange(48)[rank() :: 2])), OWN, None),
    "a DistributedSampler": (lambda: with_distributed_sampler(range(24)), {}, None),
    "a model for each worker": (lambda: stream(range(24)), OWN | {"strategy": None}, None),
}


def hear(name):
    make_loader, options, _ = CASES[name]
    return [message for message in warnings_of(train, make_loader, **options)[1] if "nothing to do" not in message]


@pytest.mark.parametrize("name", CASES)
def test_every_worker_is_warned_of_a_fault_and_of_nothing_else(pool, name):
    expected = CASES[name][2]
    for messages in pool(2, hear, name):
        assert [expected in message for message in messages] == [True] if expected else messages == []


def evaluate_everything_everywhere(use):
    engine = samestep.Engine(seed=0, device="cpu", timeout=60)
    loader = engine.prepare_data_loader(DataLoader(range(24), 4), shard=False)
    return warnings_of(lambda: [getattr(engine, use)(batch) for batch in loader])[1]


def test_a_whole_evaluation_on_each_worker_is_warned_of_only_if_it_is_gathered(pool):
    assert pool(2, evaluate_everything_everywhere, "mean") == [[], []]
    assert all(TWICE in message for (message,) in pool(2, evaluate_everything_everywhere, "gather"))


def draw_everywhere(self, index):
    self.log.append(index)
    self.calls += 1
    own = self.python.random(), self.numpy.rand(), torch.rand((), generator=self.torch).item(), self.bound()
    return [*own, MODULE_GENERATOR.random(), self.calls, *map(next, self.iterators)]


def with_state_of_all_kinds(iterators):
    MODULE_GENERATOR.bit_generator.state = np.random.default_rng(1).bit_generator.state
    generators = {"python": random.Random(2), "numpy": np.random.RandomState(3), "torch": torch.Generator()}
    held = {"bound": np.random.default_rng(4).random, "iterators": [itertools.count() for _ in range(iterators)]}
    return Computed(draw_everywhere, **generators, **held, log=[], calls=0, rank=rank())


def read_after_a_comparison(iterators):
    engine = samestep.Engine(seed=0, device="cpu", timeout=60)
    dataset = with_state_of_all_kinds(iterators)
    engine.prepare_data_loader(DataLoader(dataset, 4))
    found = dataset[0], dataset.log, torch.rand(()).item()
    torch.manual_seed(0)
    return found, (with_state_of_all_kinds(iterators)[0], [0], torch.rand(()).item())


@pytest.mark.parametrize("iterators", [0, 1])
def test_comparing_datasets_uses_up_no_draw_and_no_iterator(pool, iterators):
    for found, expected in pool(2, read_after_a_comparison, iterators):
        assert found == expected


def two_stages(first, second):
    engine = samestep.Engine(seed=0, device="cpu")
    seen = []
    for loader, steps in [(engine.prepare_data_loader(first), 2), (engine.prepare_data_loader(second), 4)]:
        steps = engine.steps(loader, max_steps=steps, progress=False)
        seen.append([int(row) for step in steps for batch in step for row in batch][:8])
    return seen


class Shuffling(Stream):
    def __iter__(self):
        yield from random.sample(self.rows, len(self.rows))


def stages():
    rows, generator = list(range(100, 164)), torch.Generator().manual_seed(0)
    shuffle = partial(DataLoader, shuffle=True)
    cropped = [Subset(rows, list(range(32))) for _ in range(2)]
    cropped[1].size = 64
    yield shuffle(rows, 4), shuffle(rows, 8), True
    yield shuffle(cropped[0], 4), shuffle(cropped[1], 4), True
    yield shuffle(rows, 4, generator=generator), shuffle(rows, 4, generator=generator), True
    yield DataLoader(Shuffling(rows), 4), DataLoader(Shuffling(rows), 8), True
    yield shuffle(rows, 4), shuffle(rows, 4, generator=torch.Generator().manual_seed(1)), False
    yield shuffle(rows, 4), shuffle(list(range(64)), 4), False


@pytest.mark.parametrize(("first", "second", "repeats"), list(stages()))
def test_a_second_loader_that_repeats_the_shuffle_of_the_first_is_warned_of(first, second, repeats):
    (earlier, later), messages = warnings_of(two_stages, first, second)
    assert (earlier == later) == repeats
    assert ["'loader2' shuffles its data exactly as loader 'loader'" in each for each in messages] == [True] * repeats


def test_two_loaders_in_the_order_of_their_data_are_not_warned_of():
    assert warnings_of(two_stages, DataLoader(range(32), 4), DataLoader(range(32), 4))[1] == []
