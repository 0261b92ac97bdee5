"""A resume goes on with the batches of the unbroken run, or says that it does not."""

import random
from itertools import count

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import samestep
from tests.data.loading import plain, warnings_of

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

NOT_DUE = "does not go on with the batch that was due"
AS_EPOCH_0 = "after the resume, as it began epoch 0"


def run(directory, make_loader, steps):
    """The batches up to `steps`. At step 2 the loop changes a setting, which is in `extra`."""
    engine, settings = samestep.Engine(seed=0, device="cpu"), {"share": 0.0}
    loader = engine.prepare_data_loader(make_loader(settings))
    engine.checkpoint(directory, extra={"settings": settings})
    seen = []
    for step in engine.steps(loader, max_steps=steps, progress=False):
        seen += [plain(batch) for batch in step]
        if step.index == 2:
            settings["share"] = 1.0
    return seen


def resumed(directory, make_loader, stop, steps):
    """Whether a run that stopped once read what the unbroken run did, and what it was told."""
    unbroken, messages = warnings_of(run, directory / "unbroken", make_loader, steps)
    assert messages == []
    broken, messages = warnings_of(
        lambda: run(directory / "run", make_loader, stop) + run(directory / "run", make_loader, steps)
    )
    return broken == unbroken, " ".join(messages)


def mixture(settings):
    sources = count(), count(50)
    return (next(sources[random.random() < settings["share"]]) for _ in range(40))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows())


class Drawing(Sampler):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return self.rows()


class OwnGenerator(IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return iter(self.generator.sample(range(12), 12))


class Reseeding(OwnGenerator):
    def __iter__(self):
        self.generator.seed(1)
        return super().__iter__()


class Counting(IterableDataset):
    def __init__(self, name):
        self.name = name
        setattr(self, name, 0)

    def __iter__(self):
        vars(self)[self.name] += 1
        return iter(random.Random(vars(self)[self.name]).sample(range(12), 12))


def shuffled_by_hugging_face():
    import datasets

    rows = datasets.Dataset.from_dict({"x": list(range(200))}).to_iterable_dataset(num_shards=4)
    return rows.shuffle(seed=0, buffer_size=32)


def column(rows):
    return [row["x"] for row in rows]


FAULTS = {
    "a stream's mixture": (lambda s: DataLoader(Stream(lambda: mixture(s)), 4), (3, 6), NOT_DUE),
    "a sampler's mixture": (lambda s: DataLoader(range(99), 4, sampler=Drawing(lambda: mixture(s))), (3, 6), NOT_DUE),
    "a lost shuffle buffer": (
        lambda s: StatefulDataLoader(shuffled_by_hugging_face(), 4, collate_fn=column),
        (8,),
        NOT_DUE,
    ),
    "a generator, inside a later epoch": (lambda s: DataLoader(OwnGenerator(), 4), (4,), NOT_DUE),
    "a generator, between epochs": (lambda s: DataLoader(OwnGenerator(), 4), (3, 6), AS_EPOCH_0),
    "a count of epochs": (lambda s: DataLoader(Counting("epoch"), 4), (3, 6), AS_EPOCH_0),
    "another count": (lambda s: DataLoader(Counting("rounds"), 4), (3, 6), AS_EPOCH_0),
}


@pytest.mark.parametrize(("make_loader", "stops", "expected"), FAULTS.values(), ids=FAULTS)
def test_a_resume_that_reads_other_batches_says_so(tmp_path, make_loader, stops, expected):
    for stop in stops:
        same, told = resumed(tmp_path / str(stop), make_loader, stop, 9)
        assert not same
        assert expected in told


CORRECT = {
    "shuffled": lambda s: DataLoader(range(12), 4, shuffle=True),
    "a stream that repeats": lambda s: DataLoader(Stream(lambda: range(12)), 4),
    "a stream that reseeds": lambda s: DataLoader(Reseeding(), 4),
    "a stream that draws": lambda s: DataLoader(Stream(lambda: torch.rand(12, 2).bfloat16()), 4),
    "a replayed shuffle buffer": lambda s: DataLoader(shuffled_by_hugging_face().take(12), 4, collate_fn=column),
}


@pytest.mark.parametrize("make_loader", CORRECT.values(), ids=CORRECT)
def test_a_resume_that_reads_the_same_batches_says_nothing(tmp_path, make_loader):
    for stop in (3, 4):
        assert resumed(tmp_path / str(stop), make_loader, stop, 9) == (True, "")


def test_other_data_of_the_same_length_is_warned_of_but_a_moved_folder_is_not(tmp_path):
    def messages(name, before, after):
        run(tmp_path / name, lambda _: DataLoader(before, 4), 2)
        return warnings_of(run, tmp_path / name, lambda _: DataLoader(after, 4), 3)[1]

    (message,) = messages("values", TensorDataset(torch.zeros(20)), TensorDataset(torch.ones(20)))
    assert "has other data in dataset.tensors.0" in message
    files = [f"/old/{number}.png" for number in range(20)]
    assert len(messages("order", files, files[::-1])) == 1
    assert messages("moved", files, [file.replace("old", "new") for file in files]) == []


def test_a_second_stage_that_repeats_the_first_is_warned_of_after_a_resume_too(tmp_path):
    def stages(*limits):
        engine = samestep.Engine(seed=0, device="cpu")
        rows = range(40)
        loaders = [engine.prepare_data_loader(DataLoader(rows, 4, shuffle=True)) for _ in range(2)]
        engine.checkpoint(tmp_path)
        for loader, limit in zip(loaders, limits, strict=False):
            list(engine.steps(loader, max_steps=limit, progress=False))

    stages(2)
    with pytest.warns(UserWarning, match="shuffles its data exactly as"):
        stages(2, 4)


# Each of these takes a second loader, and returns what the loop calls in each step.


def evaluation(loader, index):
    return [row for batch in loader for row in batch.tolist()]


def look_before_the_loop(loader):
    kept = iter(loader)
    next(kept)
    return lambda index: (kept, evaluation(loader, index))[1] if index in (0, 4) else None


def look_in_one_step(loader):
    kept = []

    def use(index):
        if index == 1:
            kept.append(iter(loader))
            return next(kept[0]).tolist()
        return evaluation(loader, index) if index > 3 else None

    return use


def look_in_every_step(loader):
    kept = [None]

    def use(index):
        kept[0] = iter(loader)
        return next(kept[0]).tolist()

    return use


def restart_when_it_runs_out(loader):
    kept = [iter(loader)]

    def use(index):
        if (batch := next(kept[0], None)) is None:
            kept[0] = iter(loader)
            batch = next(kept[0])
        return batch.tolist()

    return use


def cycle_in_a_generator(loader):
    def cycle():
        while True:
            yield from loader

    kept = cycle()
    return lambda index: next(kept).tolist()


def evaluate_and_take_a_batch(loader):
    take = restart_when_it_runs_out(loader)
    return lambda index: (evaluation(loader, index), take(index))


def make_it_in_the_first_step(loader):
    kept = []

    def use(index):
        kept[:] = kept or [iter(loader)]
        return next(kept[0]).tolist()

    return use


def with_second_loader(directory, pattern, steps):
    engine = samestep.Engine(seed=0, device="cpu")
    loader, second = (engine.prepare_data_loader(DataLoader(range(size), 8)) for size in (80, 24))
    engine.checkpoint(directory)
    use = pattern(second)
    return [use(step.index) for step in engine.steps(loader, max_steps=steps, progress=False)]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "pattern",
    [
        look_before_the_loop,
        look_in_one_step,
        look_in_every_step,
        restart_when_it_runs_out,
        cycle_in_a_generator,
        evaluate_and_take_a_batch,
    ],
)
def test_an_open_iterator_goes_on_after_a_resume_only_if_the_training_uses_it(tmp_path, pattern):
    unbroken = with_second_loader(tmp_path / "unbroken", pattern, 7)
    for stops in ((1, 2, 3, 4, 5, 7), (2, 7), (4, 7)):
        directory = tmp_path / str(stops)
        assert [seen for stop in stops for seen in with_second_loader(directory, pattern, stop)] == unbroken


def test_an_iterator_that_was_taken_for_a_look_but_is_kept_is_warned_of(tmp_path):
    with_second_loader(tmp_path, make_it_in_the_first_step, 1)
    with pytest.warns(UserWarning, match="keeps an iterator over loader 'loader2' while it trains"):
        with_second_loader(tmp_path, make_it_in_the_first_step, 3)


def test_a_plain_loop_goes_on_after_a_load_and_an_evaluation_starts_afresh(tmp_path):
    def prepare():
        engine = samestep.Engine(seed=0, device="cpu")
        return engine, *(engine.prepare_data_loader(DataLoader(range(40), 8)) for _ in range(2))

    engine, loader, held_out = prepare()
    look = iter(held_out)
    next(look)
    for batch in loader:
        if 16 in batch:
            engine.save(tmp_path / "saved")
    engine, loader, held_out = prepare()
    engine.load(tmp_path / "saved")
    assert (evaluation(loader, 0), evaluation(held_out, 0)) == (list(range(24, 40)), list(range(40)))
