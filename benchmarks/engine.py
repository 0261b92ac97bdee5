"""The engine beside a hand-written loop on torch's DDP, Accelerate and Lightning Fabric, on one-thread CPU workers.

python benchmarks/engine.py [same] [speed] [overhead] [memory]
"""

import argparse
import gc
import os
import re
import statistics
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from engine_loops import FUSED_ADAMW, PEER_MEANS, PEERS, Job, mean_with_samestep, with_samestep
from timing import hardware, interleaved, print_table, speedup
from torch import nn
from torch.utils.data import TensorDataset

import samestep
from samestep.cli.gpt import CONTEXT, GPT, Corpus, python_documentation

OURS = {"samestep": with_samestep, "samestep, bitwise": partial(with_samestep, bitwise=True)}


def token_loss(model, batch):
    codes, labels = batch
    return F.cross_entropy(model(codes).flatten(0, 1), labels.flatten()), (labels >= 0).sum()


def squared_loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1]), None


def gpt_job(dropout=0.0, ragged=False):
    corpus = Corpus(python_documentation())
    codes, labels = corpus.train[:6400]
    if ragged:
        lengths = torch.randint(1, CONTEXT + 1, (len(labels), 1), generator=torch.Generator().manual_seed(0))
        labels = labels.masked_fill(torch.arange(CONTEXT) >= lengths, -100)
    model = partial(GPT, len(corpus.alphabet), dropout=dropout)
    return Job(model, TensorDataset(codes, labels), token_loss, batch_size=32, micro_batch_size=8, clip_norm=1.0)


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).double()


def trained_weights(dropout):
    """The weights at the start, and after 20 steps with each library. Peers take their share in one pass."""
    job = gpt_job(dropout, ragged=True)
    torch.manual_seed(0)
    weights = {"start": weights_of(job.model())}
    for name, loop in (PEERS | OURS).items():
        steps = loop(job if name in OURS else replace(job, micro_batch_size=None))
        weights[name] = weights_of(next(islice(steps, 19, None)))
    return weights


def same_on_workers(with_metric):
    weights = [trained_weights(dropout) for dropout in (0.0, 0.1)]
    if not with_metric:
        return weights, {}
    correct = (torch.rand(1001, generator=torch.Generator().manual_seed(0)) < 0.75).double()
    means = PEER_MEANS | dict.fromkeys(OURS, mean_with_samestep)
    return weights, {name: abs(mean(correct, 64).item() - correct.mean().item()) for name, mean in means.items()}


def same():
    (alone, _), (together, errors) = (samestep.launch(same_on_workers, n > 1, workers=n)[0] for n in (1, 2))

    def apart(name, one, two):
        return f"{(one[name] - two[name]).norm() / (one[name] - one['start']).norm():.2g}"

    print("Distance between the weights on 1 and on 2 workers after 20 steps, over the distance trained:\n")
    print_table(
        ["", "ragged tokens", "and dropout", "error of an accuracy on 1,001 samples"],
        [[name, *map(partial(apart, name), alone, together), f"{errors[name]:.2g}"] for name in PEERS | OURS],
    )


def timed(loops, rounds, steps):
    """Seconds per step of each loop, in each round. Every worker takes the loops in the same order."""

    def advance(loop, deterministic):
        torch.use_deterministic_algorithms(deterministic)  # The process is shared, and only bitwise pays for this.
        for _ in range(steps):
            next(loop)

    contenders = {name: partial(advance, loop, "bitwise" in name) for name, loop in loops.items()}
    interleaved(contenders, rounds=3)
    times = interleaved(contenders, rounds=rounds, budget=float("inf"))
    return {name: [seconds / steps for seconds in rounds] for name, rounds in times.items()}


def speed_on_workers(rounds):
    job = gpt_job()
    loops = {name: loop(job) for name, loop in (PEERS | OURS).items()}
    loops["samestep with its own AdamW"] = with_samestep(replace(job, optimizer=samestep.optim.AdamW))
    return timed(loops, rounds, steps=1)


def speed():
    runs = [samestep.launch(speed_on_workers, 50 * workers, workers=workers)[0] for workers in (1, 2)]
    print("Step time on the demo's GPT, and over the hand-written loop's:\n")

    def cell(times, name):
        return f"{statistics.median(times[name]) * 1e3:.1f} ms, {speedup(times[next(iter(PEERS))], times[name]):.3f}x"

    print_table(["", "1 worker", "2 workers"], [[name, *(cell(times, name) for times in runs)] for name in runs[0]])


def tiny_mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))


def overhead_on_workers():
    job = Job(tiny_mlp, TensorDataset(torch.ones(4096, 16), torch.ones(4096, 1)), squared_loss, batch_size=16)
    loops = {name: loop(job) for name, loop in (PEERS | {"samestep": with_samestep}).items()}
    loops["samestep with its own AdamW"] = with_samestep(replace(job, optimizer=samestep.optim.AdamW))
    return timed(loops, rounds=40, steps=20)


def overhead():
    runs = [samestep.launch(overhead_on_workers, workers=workers)[0] for workers in (1, 2)]
    print("Step time on a tiny MLP, and what it adds to the hand-written loop's:\n")

    def cell(times, name):
        added = [ours - theirs for ours, theirs in zip(times[name], times[next(iter(PEERS))], strict=True)]
        return f"{statistics.median(times[name]) * 1e6:.0f} µs, {statistics.median(added) * 1e6:+.0f}"

    print_table(["", "1 worker", "2 workers"], [[name, *(cell(times, name) for times in runs)] for name in runs[0]])


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def memory_on_workers(loops):
    """Each loop's peak growth of the process and its optimizer state, in bytes per parameter."""
    optimizers = []

    def optimizer(kind, parameters):
        optimizers.append(kind(parameters))
        return optimizers[-1]

    def layers(width):
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(32)))

    rows = {}
    for name, loop in loops.items():
        kind = FUSED_ADAMW if name in PEERS else samestep.optim.AdamW
        for width in (16, 1024):  # The small one loads the code that the large one needs.
            data = TensorDataset(torch.ones(64, width), torch.ones(64, width))
            job = Job(partial(layers, width), data, squared_loss, 16, 2, optimizer=partial(optimizer, kind))
            optimizers.clear()
            gc.collect()
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before = resident_bytes("VmRSS")
            next(islice(loop(job), 2, None))
        parameters = 32 * (width + 1) * width
        state = [value for values in optimizers[-1].state.values() for value in values.values()]
        state_bytes = sum(getattr(value, "_local_tensor", value).nbytes for value in state)
        rows[name] = (resident_bytes("VmHWM") - before) / parameters, state_bytes / parameters
        del state
    return rows


def memory():
    loops = PEERS | {f'samestep "{name}"': partial(with_samestep, strategy=name) for name in ("ddp", "zero", "fsdp")}
    loops['samestep "ddp", bitwise'] = partial(with_samestep, bitwise=True)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Freed tensors go back to the system, as they would on a GPU.
    runs = [samestep.launch(memory_on_workers, loops, workers=workers) for workers in (2, 4)]
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
    print("Bytes per parameter on the fullest worker (34M parameters, fp32 AdamW, 8 micro-batches a step):\n")
    print_table(
        ["", "2 workers: peak", "optimizer state", "4 workers: peak", "optimizer state"],
        [[name, *(f"{max(rows[name][i] for rows in run):.1f}" for run in runs for i in (0, 1))] for name in loops],
    )


def main():
    parts = {part.__name__: part for part in (same, speed, overhead, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    print(f"{hardware()}\n")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
