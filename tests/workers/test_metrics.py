"""`gather` and `mean` give the one-process metric."""

import math
import time
from collections import namedtuple

import pytest
import torch
from torch.utils.data import DataLoader

import samestep

Pair = namedtuple("Pair", "x y")


def evaluate(samples, batch_size):
    engine = samestep.Engine(device="cpu")
    gathered, means, total, count = [], [], 0.0, 0
    for batch in engine.prepare_data_loader(DataLoader(range(samples), batch_size)):
        gathered += engine.gather(batch).tolist()
        means.append(engine.mean(batch.double().square().mean(), weight=len(batch)).item())
        if not engine.is_filler:
            total, count = total + batch.sum().item(), count + len(batch)
    return gathered, means, engine.mean(total / count if count else math.nan, weight=count)


@pytest.mark.parametrize(("samples", "batch_size"), [(1001, 100), (2, 8)])
def test_the_metric_has_no_duplicate_or_filler_and_keeps_data_order(pool, samples, batch_size):
    batch_means = [batch.double().square().mean().item() for batch in DataLoader(range(samples), batch_size)]
    for gathered, means, overall in pool(3, evaluate, samples, batch_size):
        assert gathered == list(range(samples))
        assert means == pytest.approx(batch_means, rel=1e-15)
        assert overall == pytest.approx((samples - 1) / 2, rel=1e-15)


def describe(batch):
    return {
        "pair": Pair(batch, batch[:, None].float().numpy()),
        "list": [batch, -batch],
        "names": [f"#{index}" for index in batch.tolist()],
        "ragged": [torch.ones(index) for index in batch.tolist()],
        "nothing": None,
    }


def gather_containers():
    engine = samestep.Engine(device="cpu")
    loader = engine.prepare_data_loader(DataLoader(range(8), 6))
    return [
        (engine.gather(describe(batch)), engine.gather(torch.ones(len(batch), 1 + batch.max()))) for batch in loader
    ]


def test_containers_keep_their_shape_and_samples_of_different_shapes_become_a_list(pool):
    for seen in pool(3, gather_containers):
        for (gathered, _), batch in zip(seen, DataLoader(range(8), 6), strict=True):
            expected = describe(batch)
            assert type(gathered["pair"]) is Pair
            assert gathered.pop("names") == expected.pop("names")
            torch.testing.assert_close(gathered, expected)
        assert [len(sample) for _, padded in seen for sample in padded] == [2, 2, 4, 4, 6, 6, 7, 8]


def mean_in_uneven_micro_batches():
    engine = samestep.Engine(device="cpu")
    loader = engine.prepare_data_loader(DataLoader(range(4), 4), micro_batch_size=1)
    with pytest.raises(RuntimeError, match=r"they have \[2, 1, 1\] micro-batches"):
        for step in engine.steps(loader, progress=False):
            for _ in step:
                engine.mean(1.0)
    return engine.mean(torch.tensor([engine.rank, 1]), weight=engine.rank).tolist()


def test_a_collective_among_uneven_micro_batches_is_refused_instead_of_hanging(pool):
    assert pool(3, mean_in_uneven_micro_batches) == [pytest.approx([5 / 3, 1])] * 3


def take_turns(path):
    engine = samestep.Engine(device="cpu")
    with engine.main_first():
        if engine.is_main:
            time.sleep(0.2)
            path.write_text("downloaded")
        found = path.read_text()
    if engine.rank == 2:
        time.sleep(0.2)
        path.with_suffix(".late").touch()
    engine.barrier()
    return found, path.with_suffix(".late").exists()


def test_main_first_and_barrier_hold_the_others_back(pool, tmp_path):
    assert pool(3, take_turns, tmp_path / "file") == [("downloaded", True)] * 3
