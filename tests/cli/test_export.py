import os

import pytest
from safetensors.torch import load_file
from torch import nn

import samestep
from samestep.cli import main
from tests.checkpoint.job import Net, assert_same, names, run


def export(*args):
    return main(["export", *map(str, args)])


def test_a_sharded_checkpoint_becomes_one_file_that_plain_torch_loads(pool, tmp_path):
    state = pool(2, run, tmp_path / "run", 3, strategy="fsdp")[0]
    assert export(tmp_path / "run", tmp_path / "out.safetensors") == 0
    model = Net()
    model.load_state_dict(load_file(tmp_path / "out.safetensors"))
    assert_same(dict(model.state_dict()), state["model"])


@pytest.fixture
def models(tmp_path):
    engine = samestep.Engine(device="cpu")
    tied = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    tied[2].weight = tied[0].weight
    models = {"tied": tied, "large": nn.Linear(2, 2), "average": nn.Linear(3, 1)}
    nn.init.constant_(models["large"].bias, 1e6)
    for name in ("tied", "large"):
        engine.prepare_model(models[name], name=name)
    engine.save(tmp_path / "saved", extra={"average": models["average"]})
    return models


@pytest.mark.parametrize("name", ["tied", "average"])
def test_one_of_several_models_in_another_type(tmp_path, models, name):
    assert export(tmp_path / "saved", tmp_path / "out.safetensors", "--model", name, "--dtype", "bfloat16") == 0
    assert_same(load_file(tmp_path / "out.safetensors"), dict(models[name].bfloat16().state_dict()))


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("out", [], "say which model with --model; the checkpoint holds average, tied, large"),
        ("out", ["--model", "small"], "there is no model 'small'"),
        ("out", ["--model", "large", "--dtype", "fp16"], "bias has values beyond the range of torch.float16"),
        ("absent/out", ["--model", "tied"], "a directory that exists"),
        ("out", ["--model", "tied", "--max-shard-size", "big"], "a size such as '500MB'"),
        ("saved/manifest.json", ["--model", "tied"], "a checkpoint's own file"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(tmp_path, models, capsys, out, options, message):
    assert export(tmp_path / "saved", tmp_path / out, *options) == 1
    assert message in capsys.readouterr().err
    assert names(tmp_path) == ["saved"]


def test_a_damaged_checkpoint_is_not_exported(tmp_path, models, capsys):
    (file,) = tmp_path.glob("saved/worker-*")
    os.truncate(file, 100)
    assert export(tmp_path / "saved", tmp_path / "out", "--model", "tied") == 1
    assert f"{file} is damaged" in capsys.readouterr().err
