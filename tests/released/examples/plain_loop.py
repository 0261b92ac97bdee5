"""A samestep optimizer in a plain torch loop, with no engine. It fits a sum of waves.

    python examples/plain_loop.py --state-dtype int8
    python examples/plain_loop.py --optimizer lamb --lr 0.02
    torchrun --nproc-per-node 2 examples/plain_loop.py

--help lists the optimizers and their flags.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import samestep

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=500)
samestep.optim.add_arguments(parser)
args = parser.parse_args()

rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    dist.init_process_group("gloo")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1))
optimizer = samestep.optim.from_arguments(args, model.parameters())  # Or AdamW(model.parameters(), ...), as in torch.
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

torch.manual_seed(1 + rank)
for step in range(args.steps):
    x = torch.randn(128, 4)
    loss = F.mse_loss(model(x), torch.sin(2 * x).sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.all_reduce_grads()  # The mean over torchrun's workers. Alone, it does nothing.
    norm = optimizer.clip_grad_norm(1.0)  # Only measures: the step clips, in its one pass.
    optimizer.step()
    scheduler.step()
    if rank == 0 and (step % 100 == 0 or step == args.steps - 1):
        print(f"step {step}: loss {loss.item():.4f}, grad norm {norm:.3f}")

if rank == 0:
    print(f"optimizer state: {optimizer.memory() / sum(p.numel() for p in model.parameters()):.2f} bytes per parameter")
if dist.is_initialized():
    dist.destroy_process_group()
