"""The global generators belong to the engine at work, whatever an earlier one has left unfinished."""

import gc
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import samestep


def unfinished_epoch(engine):
    next(batches := iter(engine.prepare_data_loader(DataLoader(range(8), 2))))
    return [batches]


def unfinished_pass(engine):
    steps = engine.steps(max_steps=2, progress=False)
    next(batches := iter(next(steps).over(torch.ones(4), 2)))
    return [steps, batches]


def draws(loop, between):
    engine, found = samestep.Engine(seed=1, device="cpu"), []
    loader = engine.prepare_data_loader(DataLoader(range(4), 2))
    for _ in engine.steps(loader, epochs=1, progress=False) if loop == "steps" else loader:
        between()
        found.append((random.random(), np.random.random(), torch.rand(1).item()))
    return found


@pytest.mark.parametrize("loop", ["steps", "plain"])
@pytest.mark.parametrize("leave", [unfinished_epoch, unfinished_pass])
def test_an_earlier_engines_iterator_that_is_freed_late_changes_no_draw(leave, loop):
    """The garbage collector may free it at any moment."""
    expected, left = draws(loop, lambda: None), leave(samestep.Engine(seed=0, device="cpu"))

    def free():
        if left:
            left.clear()
            gc.collect()

    assert draws(loop, free) == expected


def test_a_break_after_an_evaluation_still_puts_the_generators_back():
    engine = samestep.Engine(seed=0, device="cpu")
    loader, before = engine.prepare_data_loader(DataLoader(range(4), 2)), torch.get_rng_state()
    for _ in loader:
        engine.evaluate(loader, lambda batch: {"noise": torch.rand(())})
        break
    assert torch.equal(torch.get_rng_state(), before)
