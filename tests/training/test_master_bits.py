"""16-bit weights lose neither the low bits that they began with, nor small updates without a warning."""

import gc
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader

import samestep
from samestep import cli
from samestep.optim import LAMB, SGD, AdamW, Shampoo
from tests import runs

DATA = runs.points(16, features=64)


def network(seed=1):
    """Its first weight is large enough for "zero" to cut it by rows."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 192), nn.Tanh(), nn.Linear(192, 1))


def start(strategy="auto", optimizer_fn=AdamW, lr=0.0, model=None):
    engine = samestep.Engine(precision="bf16-true", strategy=strategy, seed=0, device="cpu", timeout=60)
    model = engine.prepare_model(model or network())
    optimizer = engine.prepare_optimizer(optimizer_fn(model.parameters(), lr=lr))
    return engine, model, optimizer, engine.prepare_data_loader(DataLoader(DATA, 8), micro_batch_size=4)


def train(engine, model, optimizer, loader, steps=1):
    for step in engine.steps(loader, max_steps=steps, progress=False):
        for batch in step:
            engine.backward(runs.squared_loss(model, batch)[0])
        engine.step(optimizer)


def exported(directory, *options):
    file = directory.with_suffix(".safetensors")
    assert cli.main(["export", str(directory), str(file), *options]) == 0
    return load_file(file)


def assert_fp32_equal(found, expected):
    """A weight that lies exactly between two bf16 values may lose its last bit."""
    torch.testing.assert_close(found, dict(expected), rtol=2**-23, atol=0)


def stand_still(directory, strategy, optimizer_fn, reloaded=None):
    """One step at a rate of 0, after which the weights should be those that were given."""
    engine, model, optimizer, loader = start(strategy, optimizer_fn)
    if reloaded:
        engine.load(reloaded, models_only=True)
    train(engine, model, optimizer, loader)
    engine.save(directory)


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp", None])
def test_fp32_weights_come_out_as_they_went_in(pool, tmp_path, strategy):
    kinds = [AdamW, partial(SGD, momentum=0.9), LAMB] + ([Shampoo] if strategy in ("ddp", "zero") else [])
    pool(2, runs.each, [partial(stand_still, tmp_path / f"{i}", strategy, kind) for i, kind in enumerate(kinds)])
    model = ["--model", "model@1"] if strategy is None else []
    for number in range(len(kinds)):
        assert_fp32_equal(exported(tmp_path / f"{number}", "--dtype", "fp32", *model), network().state_dict())
    for options in ([], ["--dtype", "bf16"]):
        assert runs.as_bytes(exported(tmp_path / "0", *options, *model)) == runs.as_bytes(
            network().bfloat16().state_dict()
        )


def test_24_master_bits_keep_eight_of_the_low_bits(tmp_path):
    stand_still(tmp_path / "run", "auto", partial(AdamW, master_bits=24))
    found = exported(tmp_path / "run", "--dtype", "fp32")
    torch.testing.assert_close(found, dict(network().state_dict()), rtol=2**-15, atol=0)


def test_ties_and_special_values_keep_their_weight_and_tied_keys_their_bits(tmp_path):
    model = nn.Sequential(nn.Linear(64, 1), nn.Identity())
    model[1].weight = model[0].weight
    model[0].weight.data[0, :5] = torch.tensor([1 + 2**-8, -1 - 2**-8, 1 + 3 * 2**-8, 2 - 2**-20, 0.0])
    given = {key: value.clone() for key, value in model.state_dict().items()}
    engine, *rest = start(model=model)
    train(engine, *rest)
    engine.save(tmp_path / "run")
    assert torch.equal(model[0].weight, given["0.weight"].bfloat16())
    assert_fp32_equal(exported(tmp_path / "run", "--dtype", "fp32"), given)


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_weights_that_are_loaded_later_get_no_bits_of_the_earlier_ones(pool, tmp_path, strategy):
    later = network()
    later[0].weight.data[0] += 1  # Under "fsdp", only the first worker sees the difference.
    engine = samestep.Engine(precision="bf16-true", device="cpu")
    engine.prepare_model(later)
    engine.save(tmp_path / "later")
    pool(2, stand_still, tmp_path / "run", strategy, AdamW, tmp_path / "later")
    assert torch.equal(exported(tmp_path / "run", "--dtype", "fp32")["0.weight"], later[0].weight.float())


def resumed(directory, strategy, stops):
    for steps in stops:
        engine, *rest = start(strategy, lr=1e-9)  # So small that no bf16 weight shows that it has been loaded.
        if directory.exists():
            engine.load(directory)
        train(engine, *rest, steps=steps)
        engine.save(directory)


@pytest.mark.parametrize("strategy", ["zero", "fsdp"])
def test_a_checkpoints_bits_stand(pool, tmp_path, strategy):
    jobs = [partial(resumed, tmp_path / name, strategy, stops) for name, stops in (("whole", [3]), ("cut", [0, 2, 3]))]
    pool(2, runs.each, jobs)
    whole, cut = (exported(tmp_path / name, "--dtype", "fp32") for name in ("whole", "cut"))
    assert runs.as_bytes(cut) == runs.as_bytes(whole)
    assert not torch.equal(whole["0.weight"], network()[0].weight)


def test_no_copy_outlives_the_first_update_and_frozen_weights_get_no_state():
    model = network()
    model[0].weight.requires_grad_(False)
    originals = [StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()]
    engine, model, optimizer, loader = start(model=model)
    assert all(each.expired() for each in originals)
    originals = [StorageWeakRef(rest.untyped_storage()) for rest in engine._master_bits.still_current().values()]
    assert len(originals) == 3
    model[0].bias.requires_grad_(False)
    train(engine, model, optimizer, loader)
    gc.collect()
    assert all(each.expired() for each in originals)
    assert {parameter for parameter, state in optimizer.state.items() if state} == set(model[2].parameters())


@pytest.mark.parametrize(
    ("precision", "dtype", "optimizer_fn"),
    [
        ("bf16", torch.bfloat16, torch.optim.AdamW),
        ("fp16", torch.float16, torch.optim.SGD),
        ("fp32", torch.bfloat16, lambda parameters: samestep.optim.wrap(torch.optim.Adam(parameters))),
    ],
)
def test_another_librarys_optimizer_on_16_bit_weights_is_warned_of(precision, dtype, optimizer_fn):
    engine = samestep.Engine(precision=precision, device="cpu")
    model = engine.prepare_model(runs.mlp().to(dtype))
    with pytest.warns(UserWarning, match=f"trains 4 parameter.* stored in {dtype}.*load the model in float32"):
        engine.prepare_optimizer(optimizer_fn(model.parameters()))


def test_a_frozen_16_bit_base_is_warned_of_once_it_is_unfrozen():
    engine = samestep.Engine(precision="bf16", device="cpu")
    model = runs.mlp()
    model[0].bfloat16().requires_grad_(False)
    engine.prepare_model(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = engine.prepare_optimizer(torch.optim.AdamW(model.parameters()))
        counts = []
        for step in range(3):
            model[0].requires_grad_(step > 0)
            engine.backward(model(torch.ones(2, 4)).mean())
            engine.step(optimizer)
            counts.append(len(caught))
    assert counts == [0, 1, 1]


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_optimizer_that_protects_16_bit_weights_is_not_warned_of():
    from pytorch_optimizer import StableAdamW

    for optimizer_fn in (AdamW, partial(StableAdamW, kahan_sum=True)):
        engine = samestep.Engine(precision="bf16", device="cpu")
        engine.prepare_optimizer(optimizer_fn(engine.prepare_model(runs.mlp().bfloat16()).parameters()))
