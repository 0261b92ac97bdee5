"""Kills runs at random moments and resumes them, and measures what a checkpoint costs.

python benchmarks/faults.py kills [--kills 100] [--seed 0]
python benchmarks/faults.py cost [--parameters 100]      # millions; also measured at a tenth of that
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import pickle
import random
import resource
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import samestep
from samestep.optim import AdamW

STEPS = 48
KILLS_PER_RUN = 4


def fork_server():
    """Starts processes from a server that has imported torch already, which saves seconds on each."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "llvmlite.binding", "samestep.engine"])
    return context


class Crew:
    """Worker processes that run `fn(*args, **options)`, in a process group of the system's, with no supervisor."""

    def __init__(self, scratch, workers, fn, *args, **options):
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        self.processes = []
        for rank in range(workers):
            job = (self.scratch, rank, workers, fn, args, options)
            self.processes.append(fork_server().Process(target=_work, args=job))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.send(signal.SIGKILL)
        self.wait()

    def running(self):
        return all(process.is_alive() for process in self.processes)

    def send(self, number, ranks=None):
        """Signal these workers and their loader processes, as torchrun does."""
        for rank, process in enumerate(self.processes):
            if (ranks is None or rank in ranks) and process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    (os.killpg if os.getpgid(process.pid) == process.pid else os.kill)(process.pid, number)

    def wait(self, seconds=120):
        """Each worker's exit code, or None for one that has not left in time."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        return [process.exitcode for process in self.processes]

    def output(self, rank):
        file = self.scratch / f"log-{rank}"
        return file.read_text() if file.exists() else ""

    def result(self):
        """What the main worker returned."""
        if any(code != 0 for code in self.wait()):
            raise RuntimeError("\n".join(self.output(rank) for rank in range(len(self.processes))))
        return pickle.loads((self.scratch / "result-0").read_bytes())


def _work(scratch, rank, workers, fn, args, options):
    os.setpgid(0, 0)
    with (scratch / f"log-{rank}").open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    if workers > 1:
        dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=workers)
    (scratch / f"result-{rank}").write_bytes(pickle.dumps(fn(*args, **options)))
    if workers > 1:
        dist.barrier()


class NoisyImages(Dataset):
    """75 images, so that an epoch ends in a short batch, augmented from all three global generators."""

    def __init__(self):
        self.images = torch.randn(75, 1, 8, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].flip(-1) if random.random() < 0.5 else self.images[index]
        return image * np.random.uniform(0.9, 1.1) + 0.1 * torch.randn(1, 8, 8), index % 5


def digest(value):
    """A hash of every bit of some nested state."""
    if isinstance(value, torch.Tensor):
        value = (value.dtype, value.shape, value.flatten().view(torch.uint8).numpy().tobytes())
    elif isinstance(value, dict):
        value = sorted((repr(key), digest(item)) for key, item in value.items())
    elif isinstance(value, list | tuple):
        value = [digest(item) for item in value]
    return hashlib.sha256(repr(value).encode()).hexdigest()


def train(directory, *, strategy="ddp", options=None, steps=STEPS, every=2, loader_processes=0, during_step=None):
    """A run with everything that a resume can get wrong. Returns the step it began at and a hash of its final state."""
    engine = samestep.Engine(seed=0, bitwise=True, strategy=strategy, device="cpu")
    layers = [nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(216, 301)]
    model = engine.prepare_model(nn.Sequential(*layers, nn.ReLU(), nn.Linear(301, 5)), strategy_kwargs=options)
    optimizer = engine.prepare_optimizer(AdamW(model.parameters(), lr=1e-2, state_dtype={"exp_avg": torch.int8}))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    loader = DataLoader(NoisyImages(), batch_size=16, shuffle=True, num_workers=loader_processes)
    loader = engine.prepare_data_loader(loader, micro_batch_size=4)
    log = {"losses": []}
    first = engine.checkpoint(directory, every=every, extra={"scheduler": scheduler, "log": log})
    for step in engine.steps(loader, max_steps=steps, progress=False):
        for x, y in step:
            engine.backward(nn.functional.cross_entropy(model(x), y))
            if during_step:
                during_step(engine.rank, step.index)
        log["losses"].append(engine.step(optimizer, clip_norm=1.0).loss)
        scheduler.step()
    print("after the loop")
    return first, digest(
        [engine.full_state_dict(model), engine.full_state_dict(optimizer), scheduler.state_dict(), log]
    )


def newest(directory):
    return max((int(path.name[5:]) for path in directory.glob("step-????????")), default=0)


def draw_strategy(rng):
    strategy = rng.choice(["ddp", "zero", "fsdp"])
    return {"strategy": strategy, "options": {"shard_gradients": rng.random() < 0.5} if strategy == "zero" else None}


def kill_at_random(scratch, directory, rng):
    """Start the run on some workers and kill -9 one or all. Says what the kill hit, or None if the run had ended."""
    workers, before = rng.randint(1, 4), newest(directory)
    unfinished = set(directory.glob(".samestep-partial-*/*"))
    victims = [rng.randrange(workers)] if rng.random() < 0.5 else range(workers)
    way = draw_strategy(rng)
    with Crew(scratch, workers, train, directory, **way) as crew:
        if rng.random() < 0.15:  # While starting or resuming. A lone survivor would wait for its peer to join.
            victims, delay = range(workers), rng.uniform(0, 0.2 * workers)
        else:
            target, delay = before + rng.randint(1, 8), rng.uniform(0, 0.03 * workers)
            while crew.running() and newest(directory) < target:
                time.sleep(0.001)
        time.sleep(delay)
        crew.send(signal.SIGKILL, victims)
        codes = crew.wait(30)
        if None in codes:
            raise RuntimeError(f"a worker was still running 30 s after its peer's death: {codes}")
        if -signal.SIGKILL not in codes:
            crew.result()
            return None
    moment = "between saves" if newest(directory) > before else "before a first save"
    if set(directory.glob(".samestep-partial-*/*")) - unfinished:
        moment = "in the middle of a save"
    return ("all workers" if len(victims) == workers else "one of several workers"), moment, f"under {way['strategy']}"


def kills(count, seed, scratch):
    """Tallies of `count` kills, and of how the runs that suffered them ended."""
    rng, tally = random.Random(seed), Counter()
    _, expected = Crew(scratch, 1, train, scratch / "unbroken").result()
    while tally["kills"] < count:
        directory = Path(tempfile.mkdtemp(dir=scratch))
        for _ in range(min(KILLS_PER_RUN, count - tally["kills"])):
            if hit := kill_at_random(scratch, directory, rng):
                tally.update(["kills", *hit])
        saved = newest(directory)
        first, found = Crew(scratch, rng.randint(1, 4), train, directory, **draw_strategy(rng)).result()
        tally["runs"] += 1
        tally["runs lost or set back"] += first != saved or any(directory.glob("*.damaged*"))
        tally["runs bit-identical to the unbroken one"] += found == expected
    return tally


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def build(millions):
    engine = samestep.Engine(seed=0, device="cpu")
    model = engine.prepare_model(nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(millions))))
    return engine, model, engine.prepare_optimizer(AdamW(model.parameters()))


def measure_saves(directory, millions, saves=5, every=3):
    """Seconds between two steps when a save falls there, in turn with `torch.save` of the same state."""
    engine, model, optimizer = build(millions)
    loader = engine.prepare_data_loader(DataLoader(torch.randn(100, 1000)))
    engine.checkpoint(directory / "run", every=every, keep=1)
    times, left = {"pause": [], "whole": [], "torch.save": []}, None
    for step in engine.steps(loader, max_steps=saves * every + 1, progress=False):
        if step.index and step.index % every == 0:
            times["pause"].append(time.perf_counter() - left)
            while newest(directory / "run") < step.index:
                time.sleep(0.001)
            times["whole"].append(time.perf_counter() - left)
        for x in step:
            engine.backward(model(x).square().mean())
        if step.index == 0:
            engine.step(optimizer)
            baseline = peak_bytes()
            continue
        engine.step(optimizer)
        if step.index % every == 1:
            start = time.perf_counter()
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, directory / "torch.pt")
            times["torch.save"].append(time.perf_counter() - start)
            (directory / "torch.pt").unlink()  # Or the system would still be writing it back during our turn.
        left = time.perf_counter()
    size = sum(file.stat().st_size for file in (directory / "run").glob("step-*/*"))
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {**medians, "first pause": times["pause"][0], "size": size, "memory": peak_bytes() - baseline}


def measure_load(directory, millions):
    engine, _, _ = build(millions)
    start = time.perf_counter()
    engine.checkpoint(directory / "run")
    return time.perf_counter() - start


def cost(millions, scratch):
    print(
        "| Parameters | State | `torch.save` | Pause | Pause / `torch.save` | First pause | Whole and synced after ",
        end="",
    )
    print("| Resume | Extra memory |\n" + "|---" * 9 + "|")
    for size in (millions // 10, millions):
        with tempfile.TemporaryDirectory(dir=scratch) as directory:
            m = Crew(scratch, 1, measure_saves, Path(directory), size).result()
            load = Crew(scratch, 1, measure_load, Path(directory), size).result()
        print(
            f"| {size}M | {m['size'] / 1e6:,.0f} MB | {m['torch.save']:.3f} s | {m['pause']:.3f} s "
            f"| {m['pause'] / m['torch.save']:.2f} | {m['first pause']:.3f} s | {m['whole']:.2f} s | {load:.2f} s "
            f"| {m['memory'] / 1e6:,.0f} MB |"
        )
    return m["pause"] <= m["torch.save"] / 3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["kills", "cost"], nargs="?", help="by default, both")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parameters", type=int, default=100, help="in millions, at least 10")
    parser.add_argument("--scratch", help="a directory on the disk to measure")
    args = parser.parse_args()
    met = True
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        if args.part != "cost":
            tally = kills(args.kills, args.seed, Path(scratch))
            for name, number in sorted(tally.items()):
                print(f"{number:4}  {name}")
            met = (
                tally["runs bit-identical to the unbroken one"] == tally["runs"] and not tally["runs lost or set back"]
            )
        if args.part != "kills":
            met &= cost(args.parameters, Path(scratch))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
