"""`samestep verify` on scripts with planted faults."""

import os
import re
import subprocess
import sys

import pytest

from samestep.cli import main
from samestep.cli.verify_compare import first_difference
from samestep.cli.verify_probe import START, Trial, read_records, recording_engine

SCRIPT = """
import itertools, os, sys
import torch
from torch import nn
from torch.utils.data import DataLoader
import samestep
from samestep.optim import AdamW


def train(Engine, directory, faults):
    engine = Engine(seed=0, device="cpu", bitwise="bitwise" in faults)
    data, own = torch.randn(40, 6), torch.Generator().manual_seed(0)
    if "unseeded-data" in faults:
        data[0, 0] = hash("which varies between processes") % 10**6 / 10**6
    if "data-by-rank" in faults:
        data = data.roll(engine.rank, 0)
    # The first bias has no true gradient, so Adam makes full-size updates of its rounding noise.
    layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 6)
    model = engine.prepare_model(nn.Sequential(*layers))
    lr = 0.01 * (engine.world_size if "lr-by-workers" in faults else 1)
    state_dtype = torch.bfloat16 if "bf16-state" in faults else torch.float32
    optimizer = engine.prepare_optimizer(AdamW(model.parameters(), lr=lr, state_dtype=state_dtype))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    size = None if "no-micro-batches" in faults else 4
    loader = engine.prepare_data_loader(DataLoader(data, 16, shuffle=True), micro_batch_size=size)
    if directory:
        engine.checkpoint(directory, every=100, extra={} if "unsaved-scheduler" in faults else {"scheduler": scheduler})
        engine.save(os.path.join(directory, "initial"))
    counter = itertools.count()
    for step in engine.steps(loader, max_steps=1000):
        ramp = next(counter) if "unsaved-counter" in faults else step.index
        for x in step:
            noise = torch.randn(x.shape, generator=own if "own-generator" in faults and step.index >= 2 else None)
            engine.backward((model(x + noise * ramp / 10) - x).square().mean())
        engine.step(optimizer)
        scheduler.step()
        if "main-only-edit" in faults and engine.is_main:
            model[3].bias.data.mul_(0.9)


if __name__ == "__main__":
    if "launch" in sys.argv:
        samestep.launch(train, samestep.Engine, sys.argv[1], sys.argv[2:], workers=3)
    else:
        train(samestep.Engine, sys.argv[1], sys.argv[2:])
"""


def verify(tmp_path, *faults):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "samestep", "verify", "--steps", "6", "train.py", "run", *faults]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "random"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_a_sound_script_passes_and_its_own_checkpoints_are_untouched(tmp_path):
    theirs = tmp_path / "run/step-00000003/manifest.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("samestep-checkpoint")
    code, output = verify(tmp_path, "bitwise", "launch", "--steps")
    assert code == 0, output
    for run in ("1 worker again", "killed and resumed", "2 workers"):
        assert f"{run} the same, to the bit" in output
    assert sorted((tmp_path / "run").rglob("*")) == [theirs.parent, theirs]


def test_an_unsaved_scheduler_and_data_that_depends_on_the_rank_are_both_found(tmp_path):
    code, output = verify(tmp_path, "unsaved-scheduler", "data-by-rank")
    assert code == 1
    resumed, several = output.partition("killed and resumed")[2].split("2 workers")
    assert "DIFFERENT at step 4: lr in group 0" in resumed
    assert "first tensor: model.0.weight likely cause: unsaved state: pass the scheduler" in resumed
    assert "DIFFERENT at step 0: the batch differs" in several
    assert "likely cause: data" in several


def test_an_unsaved_counter_is_found(tmp_path):
    code, output = verify(tmp_path, "unsaved-counter", "bf16-state")
    assert code == 1
    assert re.search("resumed DIFFERENT at step 3: on the same batch.*cause: unsaved state: a counter", output)
    assert "2 workers the same, within 0.1 " in output


def test_a_script_that_differs_from_itself_is_found(tmp_path):
    code, output = verify(tmp_path, "unseeded-data")
    assert code == 1
    assert "1 worker again DIFFERENT" in output
    assert "likely cause: data: the dataset or its augmentation depends on a generator with no seed" in output


@pytest.mark.parametrize(
    ("text", "message"), [(None, "is not a file"), ("1 / 0", "ZeroDivisionError"), ("", "without taking a step")]
)
def test_a_script_that_cannot_be_tested_is_not_passed(tmp_path, capsys, text, message):
    if text is not None:
        (tmp_path / "train.py").write_text(text)
    assert main(["verify", str(tmp_path / "train.py")]) == 2
    assert message in capsys.readouterr().err


def record(trial, faults):
    """The rest use workers that are running already, which saves most of the time."""
    script = {"__name__": "script"}
    exec(SCRIPT, script)
    with pytest.raises(BaseException, match=r"^$") as stop:
        script["train"](recording_engine(trial), None, faults)
    assert stop.typename == "_EnoughSteps"


def history(pool, output, workers, faults):
    output.mkdir()
    pool(workers, record, Trial([], output, output, steps=20, threads=1), faults)
    records = [read_records(output, rank) for rank in range(workers)]
    return {step: [own[step] for own in records] for step in records[0]}


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", None),
        ("own-generator", "at step 2: on the same batch, the loss .*cause: randomness: .*generator of its own"),
        ("no-micro-batches", "at step 0: .*without micro_batch_size"),
        ("lr-by-workers", "at step 0: lr in group 0 of optimizer 0 is 0.02, not 0.01"),
        ("main-only-edit", "at step 0: workers 0 and 1 hold different weights.*first tensor: model.3.bias"),
    ],
)
def test_what_differs_on_two_workers_is_told_from_rounding(pool, tmp_path, fault, expected):
    one, two = (history(pool, tmp_path / str(workers), workers, [fault]) for workers in (1, 2))
    difference = first_difference(one, two, range(START, 20), 1e-3)
    if expected is None:
        assert difference is None
        assert first_difference(one, two, range(START, 20), None), "there should be rounding to allow for"
    else:
        assert re.search(expected, difference.describe("workers", one[0][0].facts), re.DOTALL)
