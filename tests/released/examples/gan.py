"""A GAN with two optimizers, which learns to draw points from a ring of radius 2.

python examples/gan.py
torchrun --nproc-per-node 2 examples/gan.py
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import samestep
from samestep.optim import Adam

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--output", type=Path, default=Path("runs/gan"))
args = parser.parse_args()


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def generate(count):
    return generator(torch.randn(count, 8, device=engine.device))


engine = samestep.Engine(seed=0, bitwise=True)
angles = torch.rand(4096, 1) * 2 * math.pi  # Drawn after the engine has seeded, so alike on all workers.
ring = torch.cat([angles.cos(), angles.sin()], dim=1) * (2 + 0.05 * torch.randn(4096, 1))

generator = engine.prepare_model(mlp(8, 2), name="generator")
critic = engine.prepare_model(mlp(2, 1), name="critic")
generator_optimizer = engine.prepare_optimizer(Adam(generator.parameters(), 1e-3, (0.5, 0.9)), name="generator")
critic_optimizer = engine.prepare_optimizer(Adam(critic.parameters(), 4e-3, (0.5, 0.9)), name="critic")
loader = engine.prepare_data_loader(DataLoader(ring, batch_size=256, shuffle=True), micro_batch_size=128)
engine.checkpoint(args.output, every=250)

for step in engine.steps(loader, max_steps=args.steps):
    for real in step:
        fake = generate(len(real)).detach()
        engine.backward(F.softplus(-critic(real)).mean() + F.softplus(critic(fake)).mean())
    engine.step(critic_optimizer)

    for real in step:  # A second pass over the same batch, with new noise.
        engine.backward(F.softplus(-critic(generate(len(real)))).mean())
    engine.step(generator_optimizer)  # This also clears the gradients that reached the critic.

with torch.no_grad():
    radii = generate(2000).norm(dim=1)
engine.print(f"radius of generated points: {radii.mean():.3f} +- {radii.std():.3f}")
