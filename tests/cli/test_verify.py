"""`samestep verify` on scripts with planted faults."""

import dataclasses
import os
import re
import runpy
import warnings
from unittest import mock

import pytest

import samestep
from samestep.cli import main
from samestep.cli.verify_carried import lost_state, repeatable, unlike_state
from samestep.cli.verify_compare import does_the_same_work, first_difference
from samestep.cli.verify_probe import START, Trial, read_records, recording_engine

SCRIPT = """
import itertools, os, sys
import torch
from torch import nn
from torch.utils.data import DataLoader
import samestep
from samestep.optim import AdamW


def train(Engine, directory, faults):
    strategy = "fsdp" if "fsdp" in faults else "ddp"
    engine = Engine(seed=0, device="cpu", bitwise="bitwise" in faults, strategy=strategy)
    data, own = torch.randn(40, 6), torch.Generator().manual_seed(0)
    if "unseeded-data" in faults:
        data[0, 0] = int.from_bytes(os.urandom(3)) / 2**24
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
    for step in engine.steps(*[] if "no-loader" in faults else [loader], max_steps=1000):
        ramp = next(counter) if "unsaved-counter" in faults else step.index
        for x in step.over(data[torch.randint(40, (16,))], 4) if "no-loader" in faults else step:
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


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys, forked_launch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(*faults, script=SCRIPT, launch=forked_launch):
        monkeypatch.setattr("samestep.cli.verify.launch", launch)
        (tmp_path / "train.py").write_text(script)
        code = main(["verify", "--steps", "6", "train.py", "run", *faults])
        return code, " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.mark.parametrize("spawns", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sound_script_passes_and_its_own_checkpoints_are_untouched(verify, forked_launch, tmp_path, spawns):
    theirs = tmp_path / "run/step-00000003/manifest.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("samestep-checkpoint")
    code, output = verify("bitwise", "launch", "--steps", launch=samestep.launch if spawns else forked_launch)
    assert code == 0, output
    for run in ("1 worker again", "killed and resumed", "2 workers"):
        assert f"{run} the same, to the bit" in output
    assert "not restored" not in output
    assert "warning" not in output
    assert sorted((tmp_path / "run").rglob("*")) == [theirs.parent, theirs]


def test_an_unsaved_scheduler_and_data_that_depends_on_the_rank_are_both_found(verify):
    code, output = verify("unsaved-scheduler", "data-by-rank")
    assert code == 1
    resumed, several = output.partition("killed and resumed")[2].split("2 workers", 1)
    assert "DIFFERENT at step 4: lr in group 0" in resumed
    assert "first tensor: model.0.weight likely cause: unsaved state: pass the scheduler" in resumed
    assert "DIFFERENT at step 0: the batch differs" in several
    assert "likely cause: data" in several


def test_an_unsaved_counter_is_found(verify):
    code, output = verify("unsaved-counter", "bf16-state")
    assert code == 1
    assert re.search("resumed DIFFERENT at step 3: on the same batch.*cause: unsaved state: a counter", output)
    assert "not restored: counter (" in output
    assert "2 workers the same, within 0.1 " in output


def test_a_script_that_differs_from_itself_is_found(verify):
    code, output = verify("unseeded-data")
    assert code == 1
    assert "1 worker again DIFFERENT" in output
    assert "likely cause: data: the dataset or its augmentation depends on a generator with no seed" in output


@pytest.mark.parametrize(
    ("text", "message"), [(None, "is not a file"), ("1 / 0", "ZeroDivisionError"), ("", "without taking a step")]
)
def test_a_script_that_cannot_be_tested_is_not_passed(verify, capsys, text, message):
    code, output = (main(["verify", "train.py"]), capsys.readouterr().err) if text is None else verify(script=text)
    assert code == 2
    assert message in output


def record(trial, faults):
    """The rest use workers that are running already, which saves most of the time."""
    script = {"__name__": "script"}
    exec(SCRIPT, script)
    with pytest.raises(BaseException, match=r"^$") as stop:
        script["train"](recording_engine(trial), None, faults)
    assert stop.typename == "EnoughSteps"


def history(pool, output, workers, faults):
    output.mkdir()
    pool(workers, record, Trial([], output, output, steps=6, threads=1), faults)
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
    difference = first_difference(one, two, range(START, 6), 1e-3)
    if expected is None:
        assert difference is None
        assert unlike_state(one, two, 1e-3) is None
        assert not does_the_same_work(two)
        assert first_difference(one, two, range(START, 6), None), "there should be rounding to allow for"
    else:
        assert re.search(expected, difference.describe("workers", one[0][0].facts), re.DOTALL)


@pytest.mark.parametrize("options", [["fsdp"], ["no-loader"]], ids=str)
def test_batches_that_are_dealt_in_rounds_or_drawn_by_the_loop_are_compared_in_data_order(pool, tmp_path, options):
    one, two = (history(pool, tmp_path / str(workers), workers, ["bitwise", *options]) for workers in (1, 2))
    assert first_difference(one, two, range(START, 6), None) is None
    two[3][0].data[min(two[3][0].data)][0].reverse()
    assert first_difference(one, two, range(START, 6), None).detail == "the batch differs"


NO_LOADER = """
import warnings, torch, samestep

warnings.warn("the script's own")
samestep.Engine(device="cpu", seed=1).save("other")
engine = samestep.Engine(device="cpu", seed=2)
engine.load("other")
model = engine.prepare_model(torch.nn.Linear(4, 1))
optimizer = engine.prepare_optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
for _ in range(100):
    engine.backward(model(torch.randn(8, 4)).square().mean())
    engine.step(optimizer)
"""


def test_workers_that_draw_the_same_batches_fail_and_the_engines_warnings_are_shown(verify):
    code, output = verify(script=NO_LOADER)
    assert code == 1
    assert "2 workers WASTED: all workers computed the same losses" in output
    assert output.count("warning (1 worker): the script has seed=2, but the stored run's seed=1") == 1
    assert "the script's own" not in output


LOOP = """
import copy, itertools, random, sys, time
import numpy as np, torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader
import samestep

class Box: pass

engine = samestep.Engine(seed=0, device="cpu", bitwise={bitwise}, strategy={strategy!r})
model = engine.prepare_model(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6)))
optimizer = engine.prepare_optimizer(samestep.optim.AdamW(model.parameters(), lr=0.01))
data = DataLoader(torch.randn(80, 6), 16, shuffle=True, generator=torch.Generator().manual_seed(0))
loader = engine.prepare_data_loader(data, micro_batch_size=4)
extra, began, feed = {{}}, time.time(), lambda x: x
{setup}
first = engine.checkpoint(sys.argv[1], extra=extra)
{resumed}
for step in engine.steps(loader, max_steps=6):
    for x in step:
        loss = (model(feed(x)) - x).square().mean()
        engine.backward(loss)
        {each_micro_batch}
    result = engine.step(optimizer)
    seconds = time.time() - began
    {each_step}
"""


def loop(setup="", each_step="", each_micro_batch="", resumed="", bitwise=False, strategy="auto"):
    return LOOP.format(**locals())


LATE = "scheduler, average = StepLR(optimizer, 30), AveragedModel(model)"
LATE_STEP = "scheduler.step(); average.update_parameters(model)"


def test_state_that_has_not_reached_the_weights_yet_is_found(verify):
    script = loop(f"{LATE}; losses = []", f"{LATE_STEP}; losses.append(result.loss)")
    code, output = verify(script=script)
    assert code == 1
    assert "resumed DIFFERENT at step 3: average, scheduler did not come back" in output
    assert "average.n_averaged is 1, not 4 scheduler.last_epoch is 1, not 4" in output
    assert "not restored: losses (harmless for a log" in output
    assert "2 workers the same" in output


def run_here(script, trial):
    """A loop that stops after `trial.steps` leaves the checkpoint that a kill would."""
    trial.output.mkdir(exist_ok=True)
    file = trial.output / f"train-{os.getpid()}.py"
    file.write_text(script.replace("max_steps=6", f"max_steps={trial.steps}"))
    engine = recording_engine(dataclasses.replace(trial, steps=100))
    with mock.patch("samestep.Engine", engine), mock.patch("sys.argv", ["train.py", "run"]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runpy.run_path(str(file), run_name="__main__")


def trial_here(script, output, checkpoints, steps, pool=None):
    trial = Trial([], output, checkpoints, steps, threads=1)
    pool(2, run_here, script, trial) if pool else run_here(script, trial)
    records = [read_records(output, rank) for rank in range(2 if pool else 1)]
    return {step: [own[step] for own in records] for step in records[0]}


def unbroken_and_resumed(script, directory):
    first = trial_here(script, directory / "first", directory / "unbroken", 6)
    again = trial_here(script, directory / "again", directory / "cut", 3)
    return repeatable(first, again), trial_here(script, directory / "resumed", directory / "cut", 6)


CLOSURE = """
def averager(total):
    def add(): total.add_(model[0].bias.detach())
    return add
add = averager(torch.zeros(16))
"""
CARRIED = {
    "nothing": (loop(), None, []),
    "saved": (loop(f"{LATE}; extra = dict(s=scheduler, a=average)", LATE_STEP), None, []),
    "rebuilt scheduler": (
        loop("s = StepLR(optimizer, 30)", "s.step()", resumed="s.last_epoch = first"),
        None,
        [],
    ),
    "evaluation": (loop("", "if step.index == 0: out = model(x)", resumed="out = model(torch.ones(6))"), None, ["out"]),
    "cache": (loop("cache = {}", "cache[step.index] = torch.ones(2)"), None, ["cache"]),
    "average by hand": (
        loop("ema = {'w': torch.zeros(16)}", "ema['w'].lerp_(model[0].bias.data, 0.1)"),
        "ema['w'] differs",
        [],
    ),
    "average made late": (
        loop("ema = None", "if step.index == 1: ema = copy.deepcopy(model)"),
        "ema.0.weight differs",
        [],
    ),
    "attribute": (loop("box = Box(); box.sums = np.zeros(3)", "box.sums += result.loss"), "box.sums differs", []),
    "closure": (loop(CLOSURE, "add()"), "add.total differs", []),
    "generators": (
        loop(
            "a, b, c = random.Random(0), np.random.default_rng(0), torch.Generator()",
            "a.random(), b.random(), torch.rand(1, generator=c)",
        ),
        "a, b, c did not come back",
        [],
    ),
    "unprepared optimizer": (
        loop(
            "t = torch.ones(2); t.grad = torch.zeros(2); own = torch.optim.Adam([t])",
            "own.step()",
        ),
        "own.state[0]['step'] is 1.0, not 4.0",
        [],
    ),
    "counters": (
        loop("n, ticks, model.calls = 0, itertools.count(), torch.zeros(())", "n += 1; next(ticks); model.calls += 1"),
        None,
        ["n", "ticks"],
    ),
}


@pytest.mark.parametrize("case", CARRIED)
def test_what_a_resume_loses_is_told_from_temporaries_clocks_and_caches(tmp_path, case):
    script, detail, doubtful = CARRIED[case]
    unbroken, resumed = unbroken_and_resumed(script, tmp_path)
    assert first_difference(unbroken, resumed, range(3, 6), None) is None
    lost, others = lost_state(unbroken, resumed, 3)
    assert (lost is None) if detail is None else detail in lost.detail
    assert others == doubtful


def test_a_batch_that_is_fetched_early_is_named_as_the_difference(tmp_path):
    script = loop("upcoming = torch.randn(4, 6); feed = lambda x: upcoming", "upcoming = torch.randn(4, 6)")
    unbroken, resumed = unbroken_and_resumed(script, tmp_path)
    text = first_difference(unbroken, resumed, range(3, 6), None).describe("resume", unbroken[0][0].facts)
    assert "at step 3: the batch differs: the model gets upcoming from the step before" in text
    assert "fetches its next batch early" in text
    assert "same batch" not in text


def test_optimizer_state_that_differs_is_found_before_the_weights_do(tmp_path):
    spoil = "optimizer.param_groups[0]['lr'] = 0.0\nif first: optimizer.state[model[0].bias]['exp_avg'].zero_()"
    unbroken, resumed = unbroken_and_resumed(loop(resumed=spoil), tmp_path)
    assert first_difference(unbroken, resumed, range(3, 6), None).tensor == "optimizer.state.1.exp_avg"


@pytest.mark.parametrize("tolerance", [None, 1e-3])
@pytest.mark.parametrize(
    ("each_step", "each_micro_batch", "detail"),
    [
        (LATE_STEP, "", None),
        ("", "scheduler.step()", "scheduler.last_epoch is 2, not 4"),
        ("average.module[0].bias.data += loss.item()", "", "average.module.0.bias differs"),
    ],
)
def test_state_that_depends_on_the_workers_is_found(pool, tmp_path, each_step, each_micro_batch, detail, tolerance):
    script = loop(LATE, each_step, each_micro_batch, bitwise=tolerance is None)
    one = trial_here(script, tmp_path / "one", tmp_path / "a", 3)
    two = trial_here(script, tmp_path / "two", tmp_path / "b", 3, pool)
    assert first_difference(one, two, range(START, 3), tolerance) is None
    difference = unlike_state(one, two, tolerance)
    assert (difference is None) if detail is None else detail in difference.detail


TRAINER = """
class Trainer:
    def state_dict(self): return dict(model=model.state_dict(), optimizer=optimizer.state_dict())
    def load_state_dict(self, state): pass
trainer = Trainer()
"""


@pytest.mark.parametrize("strategy", ["zero", "fsdp"])
def test_an_object_that_holds_sharded_prepared_state_is_no_difference(pool, tmp_path, strategy):
    script = loop(TRAINER, strategy=strategy)
    one = trial_here(script, tmp_path / "one", tmp_path / "a", 3)
    two = trial_here(script, tmp_path / "two", tmp_path / "b", 3, pool)
    assert first_difference(one, two, range(START, 3), 1e-3) is None
    assert unlike_state(one, two, 1e-3) is None


def test_a_model_still_compiles_as_one_graph_and_pickles(tmp_path):
    script = loop("import pickle; pickle.dumps(model); model.compile(backend='eager', fullgraph=True)")
    assert list(trial_here(script, tmp_path / "one", tmp_path / "a", 2)) == [START, 0, 1]
