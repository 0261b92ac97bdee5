"""Workers that the script starts itself, a worker that exits alone, and the low bits of 16-bit weights."""

import multiprocessing
import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import samestep
from samestep import cli
from tests.gpu.watch import two_gpus

pytestmark = pytest.mark.gpu

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def device_of(rank, file, chosen):
    os.environ.update(LOOPBACK)
    if chosen is not None:
        torch.cuda.set_device(chosen)
    dist.init_process_group("nccl", init_method=f"file://{file}", rank=rank, world_size=2)
    index = samestep.Engine().device.index
    dist.destroy_process_group()
    return index


@two_gpus
@pytest.mark.parametrize(("chosen", "expected"), [([None, None], [0, 1]), ([1, 0], [1, 0])])
def test_workers_without_a_local_rank_keep_the_scripts_device_or_take_one_each(tmp_path, chosen, expected):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        assert pool.starmap(device_of, [(rank, tmp_path / "group", chosen[rank]) for rank in range(2)], 1) == expected


EXITS_ALONE = """
import sys, torch, samestep
engine = samestep.Engine(timeout=600)
ones = torch.ones(1, device=engine.device)
torch.distributed.all_reduce(ones)
if engine.rank == 1:
    sys.exit(3)
torch.distributed.all_reduce(ones)
ones.item()
"""


@two_gpus
def test_sys_exit_on_one_worker_ends_the_job(tmp_path):
    (tmp_path / "train.py").write_text(EXITS_ALONE)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, tmp_path / "train.py"]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "exitcode: 3" in done.stderr


def test_bf16_true_keeps_the_low_bits_of_fp32_weights(tmp_path):
    engine = samestep.Engine(precision="bf16-true", seed=0)
    model = torch.nn.Linear(64, 64)
    given = {key: value.clone() for key, value in model.state_dict().items()}
    optimizer = engine.prepare_optimizer(samestep.optim.AdamW(engine.prepare_model(model).parameters(), lr=0.0))
    engine.backward(model(torch.ones(2, 64, device=engine.device)).mean())
    engine.step(optimizer)
    engine.save(tmp_path / "run")
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--dtype", "fp32"]) == 0
    torch.testing.assert_close(load_file(tmp_path / "out"), given, rtol=2**-23, atol=0)
