"""Runs loops from the menu unbroken, killed and resumed, and judges whether each was right or told."""

import os
import re
from itertools import product

import torch

from tests.runs import as_bytes
from tests.training import menu
from tests.training.menu import HAZARDS, Start

BOUNDS = [int(each) for each in os.environ.get("SAMESTEP_TEST_LOOPS", "0-15").split("-")]
SEEDS = range(BOUNDS[0], BOUNDS[-1] + 1)
IDLE = "workers have nothing to do"


def outcomes_of(loops, pool, scratch):
    """For each loop, all workers' outcomes of the unbroken run, the killed one and the resumed one."""
    found = {loop.seed: [] for loop in loops}

    def run(loop, start, *args):
        try:
            found[loop.seed].append(pool(start.workers, menu.run, loop, start, *args))
        except AssertionError as failure:
            found[loop.seed].append(failure)

    for loop in loops:
        run(loop, Start())
    for number in (0, 1):  # By the number of workers, since each change of it makes new process groups.
        for loop in sorted(loops, key=lambda loop: loop.starts[number].workers):
            run(loop, loop.starts[number], scratch / str(loop.seed), None if number else loop.killed_in)
    return found


def flat(state):
    return torch.cat([value.double().flatten() for value in state.values()])


def difference(loop, state, expected):
    """In words, or nothing if the two match."""
    if loop.bitwise:
        return ", ".join(part for part in expected if as_bytes(state[part]) != as_bytes(expected[part]))
    if any(state["log"][part] != expected["log"][part] for part in ("weights", "labels")):
        return "the samples"
    tolerance = 0.05 if loop.rounds_coarsely else 1e-4
    # Of the distance trained, and for each kind apart: a count of batches would dwarf the weights.
    for which, kind in product(("model", "averaged"), ("running", "num_batches", "")):
        keys = [key for key in expected["model"] if re.search("running|num_batches|$", key)[0] == kind]
        parts = (state[which], expected[which], expected["initial"])
        ours, theirs, initial = (flat({"": torch.zeros(1)} | {key: part[key] for key in keys}) for part in parts)
        if not (ours - theirs).norm() <= tolerance * (theirs - initial).norm():
            return f"the {which} weights, by {(ours - theirs).norm() / (theirs - initial).norm():.2g}"
    for part in ("losses", "norms"):
        both = [torch.tensor(each["log"][part]) for each in (state, expected)]
        if not torch.allclose(*both, rtol=tolerance, atol=0, equal_nan=True):
            return f"the {part}"
    return ""


def judge(loop, runs):
    """Raises unless the loop is right or told, and says which."""
    for run in runs:
        if isinstance(run, AssertionError):
            raise run
        assert len({outcome.error is None for outcome in run}) == 1, f"only some workers raised: {run}"
        if run[0].error is not None:
            assert all(re.search(HAZARDS[loop.hazard], str(outcome.error)) for outcome in run), run
            return "told"
    (unbroken,), killed, resumed = runs
    said = [text for outcome in (*killed, *resumed) for text in outcome.warnings]
    if loop.hazard is not None and any(re.search(HAZARDS[loop.hazard], text) for text in said):
        return "told"
    if loop.hazard is None:
        may_idle = max(start.workers for start in loop.starts) > -(-loop.batch_size // loop.micro_batch_size)
        may_idle |= loop.loader == "uneven batches"
        assert not [text for text in [*unbroken.warnings, *said] if not (may_idle and re.search(IDLE, text))]
    assert flat(unbroken.state["model"]).isfinite().all()
    for outcome in resumed:
        assert not (apart := difference(loop, outcome.state, unbroken.state)), f"{apart} differ; it was told {said}"
    return "right"
