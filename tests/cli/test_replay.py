import json
import re
import runpy
import shutil
import textwrap

import pytest

from samestep import read_record
from samestep.cli import main
from tests.record import script
from tests.record.script import train

POISONED = 89


@pytest.fixture
def replay(capfd, monkeypatch, forked_launch):
    monkeypatch.setattr("samestep.cli.replay.launch", forked_launch)

    def run(step, *arguments):
        capfd.readouterr()
        code = main(["replay", "--step", str(step), *map(str, arguments)])
        return code, "".join(capfd.readouterr())

    return run


def table(output):
    return [line.split() for line in output.partition("first:\n")[2].partition("\n\n")[0].splitlines()[1:]]


def contents(directory):
    return {file: (file.stat().st_mtime_ns, file.is_file() and file.read_bytes()) for file in directory.rglob("*")}


def test_a_spike_on_four_workers_is_traced_to_its_sample_and_the_run_is_untouched(pool, replay, tmp_path):
    options = {"poisoned": POISONED, "board": True, "best": "val_loss", "strategy": "fsdp", "replicas": 2}
    pool(4, train, tmp_path, **options)
    spike, before = max(read_record(tmp_path)[6:], key=lambda row: row["loss"]), contents(tmp_path)
    code, output = replay(spike["step"], script.__file__, tmp_path, json.dumps(options))
    assert code == 0, output
    assert f"step {spike['step']}: matches\n" in output and "step 4:" not in output
    assert output.endswith("Every step matches the record, to the bit.\n")
    first, *others = table(output)
    assert str(POISONED) in first[3:] and not any(str(POISONED) in each[3:] for each in others)
    assert sum(float(each[1]) * len(each[3:]) for each in [first, *others]) / spike["samples"] == pytest.approx(
        spike["loss"], rel=1e-5
    )
    assert contents(tmp_path) == before


def test_the_step_of_a_corrupted_gradient_is_named(pool, replay, tmp_path):
    pool(4, train, tmp_path, corrupt=(2, 7), clip_norm=None)
    code, output = replay(9, script.__file__, tmp_path, '{"clip_norm": null}')
    assert code == 1, output
    assert re.findall(r"step (\d): (\w+)", output) == [
        *zip("56789", ["matches", "matches", "DIFFERS", "differs", "differs"], strict=True)
    ]
    assert "Step 7 is the first that does not match the record: arithmetic" in output


def test_without_bitwise_or_a_seed_it_matches_within_rounding_from_the_start(pool, replay, tmp_path):
    options = {"seed": None, "bitwise": False, "keep": 1}
    pool(3, train, tmp_path, **options)
    code, output = replay(6, script.__file__, tmp_path, json.dumps(options))
    assert code == 0, output
    assert "from its start" in output and "within the 0.001 allowed without bitwise=True" in output


OWN_BATCHES = """
    import sys, torch, samestep
    engine = samestep.Engine(seed=0, device="cpu", loss_scale=8.0)
    model = engine.prepare_model(torch.nn.Linear(1, 1, bias=False))
    optimizer = engine.prepare_optimizer(torch.optim.SGD(model.parameters()), in_backward=True)
    engine.checkpoint(sys.argv[1])
    x = torch.tensor([[1.0], [2.0], [30.0], [40.0], [5.0]])
    for step in engine.steps(max_steps=1, progress=False):
        for own in step.over(x, 2):
            engine.backward(model(own).mean())
        engine.step(optimizer)
        engine.backward_global(step.over(x, 2), model, torch.sum)
        engine.step(optimizer)
        engine.save(sys.argv[1] + "/copy")
"""


def test_each_micro_batchs_norm_is_its_part_of_the_gradient(replay, tmp_path, monkeypatch):
    (file := tmp_path / "train.py").write_text(textwrap.dedent(OWN_BATCHES))
    monkeypatch.setattr("sys.argv", [file, str(tmp_path / "run")])
    runpy.run_path(file)
    before = contents(tmp_path)
    code, output = replay(0, file, tmp_path / "run")
    assert code == 0, output
    # The gradient of the mean of w·x is the mean of x, and that of the sum its sum.
    found = [(int(update), float(norm), int(first)) for update, _, _, norm, _, first, *_ in table(output)]
    assert found == [(1, 70, 2), (0, 14, 2), (1, 5, 4), (1, 3, 0), (0, 1, 4), (0, 0.6, 0)]
    assert contents(tmp_path) == before


def test_what_cannot_be_replayed_is_told(replay, tmp_path):
    train(tmp_path / "run", 4)
    (tmp_path / "empty.py").write_text("")
    for step, arguments, said in (
        (9, [script.__file__, tmp_path / "run", "{}"], "has steps 0 to 3, and no step 9"),
        (3, [script.__file__, tmp_path / "run", '{"steps": 2}'], "ended before step 3"),
        (0, [script.__file__, tmp_path / "other", "{}"], "does not exist"),
        (0, [script.__file__], "IndexError"),
        (0, [tmp_path / "empty.py"], "never calls engine.checkpoint"),
        (0, [tmp_path / "missing.py"], "is not a file"),
    ):
        code, output = replay(step, *arguments)
        assert code == 2 and said in output, output
    assert not (tmp_path / "other").exists()


def test_a_step_that_the_record_lacks_is_not_called_a_match(replay, tmp_path):
    train(tmp_path, 4)
    shutil.rmtree(tmp_path / "samestep-record")
    train(tmp_path, 8, keep=None)
    for checkpoint in tmp_path.glob("step-*"):
        shutil.rmtree(checkpoint)
    code, output = replay(5, script.__file__, tmp_path, "{}")
    assert code == 2 and "the record lacks step 0, 1, 2" in output, output
    assert "step 5: matches" in output and "Every step matches" not in output
