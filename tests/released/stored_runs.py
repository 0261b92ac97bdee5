"""The program that wrote `runs/`, with the sources of release 0.1.0 (commit 5daf94a) on its path:

    PYTHONPATH=RELEASE/src python tests/released/stored_runs.py

For each run it kept the checkpoint of step 4, and what that release did when it went on from there to step 9. Do not
run it with later sources, and do not change what it computes: the point is that later sources agree with it.
"""

import json
import random
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import samestep
from samestep.optim import SGD, AdamW, Shampoo

STORED = Path(__file__).parent / "runs"
STOPPED_AT, LAST = 4, 9


@dataclass
class Run:
    engine: dict
    optimizer: Callable
    workers: int = 2
    width: int = 8
    stream: bool = False
    loader: dict = field(default_factory=dict)


def adamw(**options):
    return partial(AdamW, lr=0.01, eps=1e-4, **options)


RUNS = {
    "ddp": Run({"strategy": "ddp", "loss_scale": "dynamic"}, adamw(state_dtype=torch.bfloat16)),
    "bitwise": Run({"strategy": "ddp", "bitwise": True}, adamw(state_dtype=torch.int8)),
    # Wide enough for "zero" to cut the first weight by rows.
    "zero": Run({"strategy": "zero"}, adamw(state_dtype=torch.int8), width=128),
    "fsdp": Run({"strategy": "fsdp"}, adamw(state_dtype=torch.int8)),
    "dp": Run({"strategy": "dp"}, partial(torch.optim.AdamW, lr=0.01, eps=1e-4), workers=1),
    "separate": Run({"strategy": None}, adamw(state_dtype=torch.float16)),
    "bf16-true": Run({"strategy": "zero", "precision": "bf16-true"}, adamw(master_bits=24)),
    "shampoo": Run({}, partial(Shampoo, lr=0.01, max_preconditioner_dim=8)),
    "stream": Run({}, partial(SGD, lr=0.05, momentum=0.9), stream=True, loader={"shard": True}),
}


def draws():
    """One number from each global generator. Whole numbers are the same on every CPU."""
    return [random.randrange(1000), int(np.random.randint(1000)), int(torch.randint(1000, ()))]


class Samples(Dataset):
    """Each has its index, the draws that its augmentation made, an input and a target."""

    def __init__(self, count):
        self.inputs = torch.randint(-64, 64, (count, 64), generator=torch.Generator().manual_seed(count)) / 64

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        drawn = draws()
        return torch.tensor([index, *drawn]), self.inputs[index] + sum(drawn) / 8192, self.inputs[index, :2]


class Stream(IterableDataset):
    def __init__(self, count):
        self.samples = Samples(count)

    def __iter__(self):
        for index, x in enumerate(self.samples.inputs):
            yield torch.tensor([index]), x, x[:2]


class Dropout(nn.Module):
    """torch's own draws another mask where it is built without MKL."""

    def forward(self, x):
        return x * (torch.rand(x.shape) > 0.25) if self.training else x


def checksums(value, path=""):
    """The CRC-32 of every tensor in a state."""
    if isinstance(value, torch.Tensor):
        return {path: zlib.crc32(value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes())}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {name: crc for key, item in items for name, crc in checksums(item, f"{path}/{key}").items()}


def train(name, directory, max_steps, **engine_options):
    """Returns what this worker saw, as plain values, and the weights that it began and ended with."""
    run = RUNS[name]
    engine = samestep.Engine(**{"seed": 7, "device": "cpu", "timeout": 60, **run.engine, **engine_options})
    layers = nn.Linear(64, run.width, bias=False), nn.BatchNorm1d(run.width), nn.Tanh(), Dropout()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "strategy='dp' needs two GPUs")
        model = engine.prepare_model(nn.Sequential(*layers, nn.Linear(run.width, 2)))
    optimizer = engine.prepare_optimizer(run.optimizer(model.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)
    data = DataLoader(Stream(44), 16) if run.stream else DataLoader(Samples(44), 16, shuffle=True)
    loader = engine.prepare_data_loader(data, micro_batch_size=4, **run.loader)
    held_out = engine.prepare_data_loader(DataLoader(Samples(6), 6, shuffle=True))
    log = {"losses": []}
    first = engine.checkpoint(directory, extra={"scheduler": scheduler, "log": log})

    began = {key: value.clone() for key, value in engine.full_state_dict(model).items()}
    loaded = checksums({"model": began, "optimizer": engine.full_state_dict(optimizer)["state"]})
    steps = []
    for step in engine.steps(loader, max_steps=max_steps, progress=False):
        seen = {"place": [step.index, step.epoch, step.ends_epoch], "draws": draws(), "micro_batches": []}
        for labels, x, y in step:
            if not engine.is_filler:
                seen["micro_batches"].append({"samples": labels.tolist(), "draws": draws()})
            engine.backward(F.mse_loss(model(x), y))
        seen["draws"] += draws()
        result = engine.step(optimizer, clip_norm=1.0)
        scheduler.step()
        log["losses"].append(result.loss)
        seen |= {"lr": optimizer.param_groups[0]["lr"], "loss_scale": result.loss_scale}
        if step.ends_epoch:
            seen["held_out"] = [engine.gather(labels[:, 0]).tolist() for labels, _, _ in held_out]
        steps.append(seen)
    record = {"first": first, "loaded": loaded, "steps": steps, "draws_after": draws(), "losses": log["losses"]}
    return record, began, dict(engine.full_state_dict(model))


def write(names, scratch):
    torch.set_num_threads(1)
    for name in names:
        train(name, STORED / name, STOPPED_AT)
        engine = samestep.Engine(device="cpu")
        if engine.is_main:
            shutil.copytree(STORED / name, scratch / name)
        engine.barrier()
        record, _, weights = train(name, scratch / name, LAST)
        (STORED / name / f"went-on-{engine.rank}.json").write_text(json.dumps(record) + "\n")
        if engine.is_main or RUNS[name].engine.get("strategy", "auto") is None:
            save_file(weights, STORED / name / f"went-on-{engine.rank}.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write([name for name, run in RUNS.items() if run.workers == 1], Path(scratch))
        samestep.launch(write, [name for name, run in RUNS.items() if run.workers == 2], Path(scratch), workers=2)
    for lock in STORED.glob("*/.samestep-*"):
        lock.unlink()
