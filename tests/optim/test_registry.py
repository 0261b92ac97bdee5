import argparse

import pytest
import torch

from samestep import optim
from samestep.optim.tools import registry
from tests.optim.problems import make_params


@pytest.fixture(autouse=True)
def registry_restored(monkeypatch):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))


def from_command(line, parser=None):
    parser = parser or argparse.ArgumentParser()
    optim.add_arguments(parser)
    assert "--max-weight-norm" in parser.format_help()
    return optim.from_arguments(parser.parse_args(line.split()), make_params())


@pytest.mark.parametrize(
    ("line", "cls", "options"),
    [
        ("", optim.AdamW, {}),
        ("--optimizer RMSprop --centered --tf_variant", optim.RMSprop, {"centered": True, "tf_variant": True}),
        ("--optimizer sgd --momentum .9 --lr 1", optim.SGD, {"momentum": 0.9, "lr": 1.0}),
        ("--betas 0 0.95 --no-bias-correction", optim.AdamW, {"betas": (0.0, 0.95), "bias_correction": False}),
        ("--betas (0.8,0.9) --state-dtype bf16", optim.AdamW, {"betas": (0.8, 0.9), "state_dtype": torch.bfloat16}),
        ("--state-dtype exp_avg=int8", optim.AdamW, {"state_dtype": {"exp_avg": torch.int8}}),
        (
            "--optimizer lamb --max-weight-norm 10 --master-bits 24",
            optim.LAMB,
            {"max_weight_norm": 10, "master_bits": 24},
        ),
    ],
)
def test_flags_build_what_the_constructor_would(line, cls, options):
    optimizer = from_command(line)
    assert type(optimizer) is cls and optimizer.defaults == cls(make_params(), **options).defaults


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"adamw has no --dampening.*--betas"):
        from_command("--dampening 0.9")
    with pytest.raises(ValueError, match="--lr takes a number, got 'fast'"):
        from_command("--lr fast")
    with pytest.raises(ValueError, match=r"unknown optimizer 'adamax'.*'adamw'"):
        optim.build("adamax", make_params())
    with pytest.raises(ValueError, match="'adam' is taken"):
        optim.register("adam")(torch.optim.Adam)


def test_a_programs_own_flags_are_used_where_they_apply():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.5)
    parser.add_argument("--dampening", type=float, default=0.9)
    parser.add_argument("--eps", type=float)
    assert from_command("", parser).defaults == optim.AdamW(make_params(), lr=0.5).defaults


def test_a_registered_optimizer_gets_flags_and_the_protocol():
    optim.register("Adagrad")(torch.optim.Adagrad)
    optimizer = from_command("--optimizer adagrad --lr-decay 0.25")
    assert type(optimizer.optimizer) is torch.optim.Adagrad and optimizer.defaults["lr_decay"] == 0.25
    assert optim.build("ADAGRAD", make_params(), lr=0.5).get_lr() == 0.5
