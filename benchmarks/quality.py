"""What narrow formats cost, and what matrix optimizers gain, in held-out loss on the demo's GPT.

    python benchmarks/quality.py formats     # each state format and master_bits against the spread of fp32's seeds
    python benchmarks/quality.py matrix      # steps and seconds to reach AdamW's final loss

Every run uses one thread, and its seconds are the process's CPU time in training steps. With `--cache FILE` finished
runs are kept, so that `--seconds N` can cut the work into pieces.
"""

import argparse
import json
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from timing import print_table

from samestep import optim
from samestep.cli.gpt import GPT, Corpus, python_documentation

STEPS, WARMUP, BATCH = 300, 20, 32
DEMO_LR = 3e-3
SEEDS = (0, 1, 2)
SEARCH_SEED = 3
MATRIX_OPTIMIZERS = ("Muon", "Shampoo", "SOAP")


@dataclass(frozen=True)
class Run:
    optimizer: str = "AdamW"
    lr: float = DEMO_LR
    seed: int = 0
    weights: torch.dtype = torch.float32
    state_dtype: torch.dtype = torch.float32
    master_bits: int = 32
    evaluate_every: int = 50
    stop_at: float = 0.0


FORMATS = {
    "fp32": {},
    "bf16 state": {"state_dtype": torch.bfloat16},
    "fp16 state": {"state_dtype": torch.float16},
    "int8 state": {"state_dtype": torch.int8},
    "bf16 weights, 24 bits, int8 state": {"weights": torch.bfloat16, "master_bits": 24, "state_dtype": torch.int8},
    **{
        f"{name} weights, {bits} bits": {"weights": dtype, "master_bits": bits}
        for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16))
        for bits in (32, 24, 16)
    },
}


def build_optimizer(run, model):
    """All have AdamW's weight decay, and their own defaults otherwise."""
    common = {"lr": run.lr, "weight_decay": 0.01, "max_grad_norm": 1.0}
    common |= {"state_dtype": run.state_dtype, "master_bits": run.master_bits}
    if run.optimizer == "AdamW":
        return optim.AdamW(model.parameters(), **common)
    if run.optimizer == "Muon":
        hidden = [param for param in model.blocks.parameters() if param.dim() == 2]
        rest = [param for param in model.parameters() if param not in set(hidden)]
        groups = [{"params": hidden}, {"params": rest, "use_muon": False}]
        return optim.Muon(groups, adjust_lr_fn="match_rms_adamw", **common)
    return optim.Shampoo(model.parameters(), soap=run.optimizer == "SOAP", **common)


def loss_of(model, codes, targets):
    """Computed in fp32 whatever the weights are, so that only the storage of weights and gradients differs."""
    weights = {name: param.float() for name, param in model.named_parameters()}
    return F.cross_entropy(torch.func.functional_call(model, weights, codes).flatten(0, 1), targets.flatten())


@torch.no_grad()
def held_out_loss(model, data):
    batches = zip(*(tensor.split(BATCH) for tensor in data.tensors), strict=True)
    return sum(loss_of(model, codes, targets).item() * len(codes) for codes, targets in batches) / len(data)


def train(run, corpus):
    """Points of (step, seconds, held-out loss), under a warm-up and a linear decay to zero."""
    torch.manual_seed(run.seed)
    model = GPT(len(corpus.alphabet)).to(run.weights)
    optimizer = build_optimizer(run, model)
    epochs = math.ceil(STEPS * BATCH / len(corpus.train))
    batches = torch.cat([torch.randperm(len(corpus.train)) for _ in range(epochs)]).split(BATCH)
    scale = 1024.0 if run.weights == torch.float16 else 1.0
    curve, seconds = [], 0.0
    for step in range(1, STEPS + 1):
        began = time.process_time()
        optimizer.set_lr(run.lr * min(step / WARMUP, (STEPS + 1 - step) / (STEPS + 1 - WARMUP)))
        (loss_of(model, *corpus.train[batches[step - 1]]) * scale).backward()
        optimizer.step(scale=scale)
        optimizer.zero_grad()
        seconds += time.process_time() - began
        if step % run.evaluate_every == 0:
            curve.append((step, seconds, held_out_loss(model, corpus.held_out)))
            if curve[-1][2] <= run.stop_at:
                break
    return curve


class Curves:
    """Trains each run once."""

    def __init__(self, cache, seconds):
        self.cache, self.deadline = cache, time.monotonic() + seconds
        self.known = json.loads(cache.read_text()) if cache and cache.exists() else {}
        self.corpus = Corpus(python_documentation())

    def __call__(self, **settings):
        run = Run(**settings)
        if repr(run) not in self.known:
            if time.monotonic() > self.deadline:
                sys.exit("out of time: run the same command again to go on")
            curve = self.known[repr(run)] = train(run, self.corpus)
            print(settings, "step {}, {:.1f} s, loss {:.4f}".format(*curve[-1]), file=sys.stderr, flush=True)
            if self.cache:
                self.cache.write_text(json.dumps(self.known))
        return self.known[repr(run)]


def compare_formats(curves):
    runs = {name: [curves(seed=seed, **settings) for seed in SEEDS] for name, settings in FORMATS.items()}
    losses = {name: torch.tensor(each)[:, :, 2] for name, each in runs.items()}
    fp32, steps = losses["fp32"], [step for step, _, _ in runs["fp32"][0]]
    rows = [
        [
            name,
            ", ".join(f"{value:.4f}" for value in loss[:, -1]),
            f"{loss[:, -1].mean():.4f}",
            f"{(loss - fp32)[:, -1].mean():+.4f}",
            "yes" if fp32[:, -1].min() <= loss[:, -1].mean() <= fp32[:, -1].max() else "NO",
        ]
        for name, loss in losses.items()
    ]
    print_table(["Format", "Held-out loss by seed", "Mean", "Less fp32's", "Within fp32's seeds"], rows)

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for axes, origin in ((left, 0), (right, fp32.mean(0))):
        axes.fill_between(steps, fp32.amin(0) - origin, fp32.amax(0) - origin, color="0.88", label="fp32's seeds")
        for name, loss in losses.items():
            axes.plot(steps, loss.mean(0) - origin, label=name, **({"color": "black"} if name == "fp32" else {}))
    left.set(xlabel="step", ylabel="held-out loss, mean of three seeds")
    right.set(xlabel="step", ylabel="difference from fp32")
    left.legend(fontsize=8)
    return figure


def search(curves, optimizer):
    """The final loss at each rate tried: from twice the demo's, halved or doubled until both neighbours are worse."""
    losses, best = {}, 2 * DEMO_LR
    while untried := [lr for lr in (best, best * 2, best / 2) if lr not in losses]:
        loss = curves(optimizer=optimizer, lr=untried[0], seed=SEARCH_SEED, evaluate_every=STEPS)[-1][2]
        losses[untried[0]] = loss if math.isfinite(loss) else math.inf
        best = min(losses, key=losses.get)
    return losses


def compare_optimizers(curves):
    searches = {name: search(curves, name) for name in ("AdamW", *MATRIX_OPTIMIZERS)}
    rates = {name: min(losses, key=losses.get) for name, losses in searches.items()}
    tried = {name: ", ".join(f"{lr:g}: {losses[lr]:.3f}" for lr in sorted(losses)) for name, losses in searches.items()}
    print_table(["Optimizer", "Final held-out loss by learning rate"], tried.items())

    # The optimizers take turns, seed by seed, so that a change in the machine's speed falls on all of them.
    runs, targets = {name: [] for name in rates}, []
    for seed in SEEDS:
        runs["AdamW"].append(curves(lr=rates["AdamW"], seed=seed, evaluate_every=20))
        targets.append(runs["AdamW"][-1][-1][2])
        for name in MATRIX_OPTIMIZERS:
            runs[name].append(curves(optimizer=name, lr=rates[name], seed=seed, evaluate_every=10, stop_at=targets[-1]))
    rows, adamw_seconds = [], mean(curve[-1][1] for curve in runs["AdamW"])
    for name, each in runs.items():
        steps, seconds, losses = zip(*(curve[-1] for curve in each), strict=True)
        if any(loss > target for loss, target in zip(losses, targets, strict=True)):
            rows.append([name, f"{rates[name]:g}", "not reached", "", "", ""])
            continue
        row = [name, f"{rates[name]:g}", ", ".join(map(str, steps)), f"{1 - mean(steps) / STEPS:.0%}"]
        rows.append([*row, f"{mean(seconds):.1f}", f"{1 - mean(seconds) / adamw_seconds:.0%}"])
    print("AdamW's final held-out loss by seed:", ", ".join(f"{target:.3f}" for target in targets), end="\n\n")
    print_table(["Optimizer", "Learning rate", "Steps by seed", "Fewer steps", "Seconds", "Less time"], rows)

    figure, both = plt.subplots(1, 2, figsize=(11, 4), layout="constrained", sharey=True)
    for column, (axes, label) in enumerate(zip(both, ("step", "CPU seconds"), strict=True)):
        axes.axhspan(min(targets), max(targets), color="0.88", label="AdamW's final loss")
        for color, (name, each) in enumerate(runs.items()):
            for curve in each:
                points = torch.tensor(curve)
                axes.plot(points[:, column], points[:, 2], f"C{color}", label=name if curve is each[0] else None)
        axes.set(xlabel=label, ylim=(min(targets) - 0.1, min(targets) + 1.2))
    both[0].set(ylabel="held-out loss, three seeds")
    both[0].legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=["formats", "matrix"])
    parser.add_argument("--cache", type=Path, help="a JSON file of finished runs; delete it after changing the code")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no run after this long")
    parser.add_argument("--plots", type=Path, default=Path(__file__).parents[1] / "docs" / "img")
    args = parser.parse_args()
    torch.set_num_threads(1)
    compare = compare_formats if args.comparison == "formats" else compare_optimizers
    figure = compare(Curves(args.cache, args.seconds))
    args.plots.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plots / f"quality-{args.comparison}.png", dpi=100)


if __name__ == "__main__":
    main()
