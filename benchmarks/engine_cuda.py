"""A whole step on one GPU, with the engine and by hand: python benchmarks/engine_cuda.py

A timing is of several steps queued back to back, as in training: the host's time or the GPU's, whichever is longer.
"""

import statistics
import tempfile
from functools import partial
from itertools import islice

import torch
from timing import hardware, interleaved, print_table, speedup
from torch import nn
from torch.utils.data import DataLoader

import samestep
from samestep.cli.gpt import CONTEXT, GPT, next_character_loss

QUEUED, MICRO_BATCHES = 5, 4
FUSED = partial(torch.optim.AdamW, fused=True)
# Each is a model and the samples in a micro-batch. With the second, the GPU waits for the host.
CASES = {
    "163M, 16,384 tokens": (partial(GPT, 50_304, width=768, depth=12, heads=12), 256),
    "the demo's, 512 tokens": (partial(GPT, 100), 8),
}


def batches(size):
    """Whole pinned batches, so that making them takes no time."""
    codes = torch.randint(100, (size, CONTEXT)).pin_memory()
    return DataLoader(range(size * 10**4), size, collate_fn=lambda indices: codes[: len(indices)])


def by_hand(build, size):
    model = build().cuda()
    optimizer = FUSED(model.parameters())
    for number, batch in enumerate(batches(size), 1):
        codes = batch.to("cuda", non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = next_character_loss(model, codes, codes)
        (loss / MICRO_BATCHES).backward()
        if number % MICRO_BATCHES == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield


def with_samestep(build, size, make=samestep.optim.AdamW, directory=None):
    engine = samestep.Engine(seed=0, precision="bf16")
    model = engine.prepare_model(build())
    optimizer = engine.prepare_optimizer(make(model.parameters()))
    loader = engine.prepare_data_loader(batches(size * MICRO_BATCHES), micro_batch_size=size)
    if directory is not None:
        engine.checkpoint(directory)
    for step in engine.steps(loader, progress=False):
        for codes in step:
            engine.backward(next_character_loss(model, codes, codes))
        engine.step(optimizer, clip_norm=1.0)
        yield


def measure(build, size, directory):
    loops = {
        "by hand, torch's fused AdamW": by_hand(build, size),
        "samestep, torch's fused AdamW": with_samestep(build, size, FUSED),
        "samestep": with_samestep(build, size),
        "samestep, recording": with_samestep(build, size, directory=directory),
    }
    contenders = {name: lambda loop=loop: list(islice(loop, QUEUED)) for name, loop in loops.items()}
    interleaved(contenders, rounds=2, device="cuda")
    times = interleaved(contenders, rounds=9, device="cuda", budget=float("inf"))
    for loop in loops.values():
        loop.close()
    baseline = next(iter(times.values()))
    return {
        name: f"{statistics.median(own) / QUEUED * 1e3:.1f} ms, {speedup(baseline, own):.3f}x"
        for name, own in times.items()
    }


def main():
    print(f"{hardware('cuda')}\n\nA GPT's step of {MICRO_BATCHES} micro-batches in bf16, and over the first row's:\n")
    columns = []
    for build, size in CASES.values():
        with tempfile.TemporaryDirectory() as directory:
            columns.append(measure(build, size, directory))
    print_table(["", *CASES], [[name, *(column[name] for column in columns)] for name in columns[0]])


if __name__ == "__main__":
    main()
