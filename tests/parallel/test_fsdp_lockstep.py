"""Workers that run different blocks under "fsdp" are named, and neither hang nor abort."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import runs
from tests.runs import assert_matches, prepare, train, train_plainly
from tests.training.told import loop, ordinary, ordinary_pass, told


class Skipping(nn.Module):
    """The first two blocks have one size, so that only their names tell them apart."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)])
        self.skipped = None

    def forward(self, x):
        for number, block in enumerate(self.blocks):
            x = x if number == self.skipped else block(x)
        return x


def skip_in_training(engine, model, optimizer, step):
    model.skipped = 1 if engine.rank == 1 else None
    ordinary(engine, model, optimizer, step)


def skip_the_first(engine, model, optimizer, step):
    model.skipped = None if engine.rank == 1 else 0
    ordinary(engine, model, optimizer, step)


@torch.no_grad()
def skip_in_evaluation(engine, model, optimizer, step):
    model.skipped = 1 if engine.rank == 1 else None
    model(torch.ones(1, 4))


def evaluate_alone(engine, model, optimizer, step):
    if engine.is_main:
        with torch.no_grad():
            model(torch.ones(1, 4))
        raise AssertionError("the result was made from weights that the others never sent")
    engine.mean(1.0)


def step_early(engine, model, optimizer, step):
    ordinary_pass(engine, model, step)
    if engine.rank != 1:
        model(torch.ones(1, 4))
    engine.step(optimizer)


def skip_backward(engine, model, optimizer, step):
    for batch in step:
        loss = runs.squared_loss(model, batch)[0]
        if engine.rank != 1:
            engine.backward(loss)
    engine.step(optimizer)


FAULTS = {
    skip_in_training: "worker 1 at FSDP's gathering of the weights of model.blocks.2",
    skip_the_first: "worker 1 at FSDP's gathering of the weights of model.blocks.0",
    skip_in_evaluation: "worker 1 at FSDP's gathering of the weights of model.blocks.2",
    evaluate_alone: "worker 0 at FSDP's gathering of the weights of model.blocks.0",
    step_early: "worker 1 at engine.step",
    skip_backward: "worker 1 at engine.step",
}


def from_step(first, fault, engine, model, optimizer, step):
    if step.index >= first:
        fault(engine, model, optimizer, step)
    else:
        ordinary(engine, model, optimizer, step)
        with torch.no_grad():
            model(torch.ones(1, 4))


@pytest.mark.parametrize("options", [{}, {"bitwise": True, "replicas": 2}], ids=str)
@pytest.mark.parametrize("first", [0, 2], ids=["at once", "once the order is known"])
@pytest.mark.every(2)
def test_all_workers_are_told_who_is_where_and_can_go_on(pool, first, options):
    options = {"strategy": "fsdp", "data": runs.points(32), **options}
    calls = [partial(told, loop, partial(from_step, first, fault), Skipping, **options) for fault in FAULTS]
    for *outcomes, afterwards in pool(4, runs.each, [*calls, partial(train, Skipping, epochs=1, **options)]):
        for outcome, place in zip(outcomes, FAULTS.values(), strict=True):
            assert place in outcome.error
            assert "all workers must run the same modules" in outcome.error
        assert_matches(afterwards, train_plainly(Skipping, runs.points(32), epochs=1))


def renormalising():
    return nn.Sequential(nn.Embedding(11, 8, max_norm=1), nn.Linear(8, 11))


def stale_graph():
    """The second backward pass is of a forward pass from before the first update."""
    engine, model, optimizer, _ = prepare(strategy="fsdp")
    x, y = runs.points()[engine.rank :: engine.world_size]
    for loss in [F.mse_loss(model(x), y), model(x).mean()]:
        engine.backward(loss)
        engine.step(optimizer)


def test_weights_that_change_where_fsdp_cannot_follow_are_named(pool):
    job = partial(told, train, renormalising, runs.tokens(8), loss_fn=runs.token_loss, strategy="fsdp", epochs=1)
    for warned, refused, stale in pool(4, runs.each, [job, partial(job, bitwise=True), partial(told, stale_graph)]):
        assert any("the forward pass writes to model.0.weight" in each for each in warned.warnings)
        assert "the forward pass writes to model.0.weight" in refused.error
        assert any("model.2 changed between its forward and its backward pass" in each for each in stale.warnings)
