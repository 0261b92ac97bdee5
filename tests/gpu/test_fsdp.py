"""FSDP's streams, NCCL's all-to-all, replicas and offloading."""

from functools import partial

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy

import samestep
from tests.gpu import training

pytestmark = pytest.mark.gpu

BITWISE = {"bitwise": True, "micro_batch_size": 8, "dropout": 0.2}


def offloaded():
    engine = samestep.Engine(strategy="fsdp", seed=0)
    net = engine.prepare_model(training.model(), strategy_kwargs={"offload_policy": CPUOffloadPolicy()})
    optimizer = engine.prepare_optimizer(samestep.optim.SGD(net.parameters(), **training.OPTIONS))
    for step in engine.steps(engine.prepare_data_loader(training.loader()), epochs=2, progress=False):
        for x, y in step:
            engine.backward(torch.nn.functional.mse_loss(net(x), y))
        engine.step(optimizer, clip_norm=training.CLIP)
    assert all(state["momentum_buffer"].to_local().is_cpu for state in optimizer.state.values())
    return engine.full_state_dict(net)


def with_sums_across_shards(make, directory, **kwargs):
    """Also through a checkpoint and a moving average."""
    for steps in (2, 4):
        engine = samestep.Engine(strategy="fsdp", seed=0)
        net = engine.prepare_model(training.model(), strategy_kwargs=kwargs)
        optimizer = engine.prepare_optimizer(make([net[0].weight, net[3].weight], lr=0.01))
        ema, loader = engine.prepare_ema(net, 0.5), engine.prepare_data_loader(training.loader())
        engine.checkpoint(directory)
        for step in engine.steps(loader, max_steps=steps, progress=False):
            for x, y in step:
                engine.backward(torch.nn.functional.mse_loss(net(x), y))
            engine.step(optimizer)
    with ema.applied():
        return {key: value.clone() for key, value in engine.full_state_dict(net).items()}


@pytest.mark.parametrize("make", [samestep.optim.LAMB, partial(samestep.optim.Muon, ns_dtype=torch.float32)])
def test_offloading_changes_nothing_for_a_rule_that_needs_other_shards(nccl, make, tmp_path):
    expected = nccl(2, with_sums_across_shards, make, tmp_path / "plain")
    found = nccl(2, with_sums_across_shards, make, tmp_path / "offloaded", offload_policy=CPUOffloadPolicy())
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)  # The weights move by 1e-3 and more.


def run_everything(replicas):
    options = {"strategy": "fsdp", "replicas": replicas}
    return {
        "offloaded": offloaded(),
        "bf16": training.engine_weights(precision="bf16", **options),
        # Last, as it changes torch's settings.
        "bitwise": training.engine_weights(**BITWISE, **options),
    }


@pytest.mark.parametrize("replicas", [1, 2])
def test_sharded_workers_match_a_plain_loop_and_have_the_bits_of_one(nccl, replicas):
    for worker in nccl(2 * replicas, run_everything, replicas):
        training.assert_trained_alike(worker["offloaded"], training.plain_weights())
        training.assert_trained_alike(worker["bf16"], training.plain_weights(torch.bfloat16), 2**-4)
        torch.testing.assert_close(worker["bitwise"], training.engine_weights(**BITWISE), rtol=0, atol=0)
