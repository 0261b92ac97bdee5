"""nanoGPT's loop: no loader, random windows of a memory-mapped file, a batch that grows, and a moving average.

    python examples/pretrain.py
    torchrun --nproc-per-node 2 examples/pretrain.py --strategy zero

Both end with the same weights, to the bit, and either resumes the other. Tokens are the bytes of --text, which by
default is the help text that comes with Python.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import samestep
from samestep.optim import AdamW

CONTEXT = 64


class GPT(nn.Module):
    def __init__(self, width, depth=2):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True, "dropout": 0.0}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, tokens):
        length, device = tokens.shape[1], tokens.device
        x = self.tokens(tokens) + self.positions(torch.arange(length, device=device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def main(args):
    engine = samestep.Engine(seed=0, bitwise=True, strategy=args.strategy)
    text = args.text or args.output / "text.txt"
    with engine.main_first():
        if args.text is None and not text.exists():
            text.parent.mkdir(parents=True, exist_ok=True)
            text.write_text("\n".join(topics.values()), encoding="utf-8")
    tokens = np.memmap(text, np.uint8, mode="r")
    split = len(tokens) - len(tokens) // 20  # The last twentieth is held out.

    model = engine.prepare_model(GPT(args.width))
    optimizer = engine.prepare_optimizer(AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1))
    ema = engine.prepare_ema(model, decay=lambda step: min(0.999, (1 + step) / (10 + step)))
    held_out = DataLoader(range(split, len(tokens) - CONTEXT, CONTEXT), batch_size=256)
    held_out = engine.prepare_data_loader(held_out, micro_batch_size=64)
    engine.checkpoint(args.output, every=100)

    def loss_at(starts):
        """Each worker reads only the windows of its own micro-batches."""
        windows = np.stack([tokens[start : start + CONTEXT + 1] for start in starts.tolist()])
        windows = engine.to_device(torch.from_numpy(windows)).long()
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def bits_per_byte():
        return engine.evaluate(held_out, lambda starts: {"loss": loss_at(starts)})["loss"] / math.log(2)

    for step in engine.steps(max_steps=args.steps):
        # Schedules that are functions of the step need nothing saved.
        optimizer.set_lr(5e-3 * min(1, (step.index + 1) / 10))
        batch_size = min(16 + step.index // 2, 64)
        starts = torch.randint(split - CONTEXT, (batch_size,))  # Seeded by the step, so alike on all workers.
        for own in step.over(starts, micro_batch_size=8):
            engine.backward(loss_at(own))
        engine.step(optimizer, clip_norm=1.0)

        if (step.index + 1) % 100 == 0 or step.index + 1 == args.steps:
            latest = bits_per_byte()
            with ema.applied():
                averaged = bits_per_byte()
            engine.print(f"step {step.index + 1}: {latest:.4f} bits per held-out byte, {averaged:.4f} when averaged")

    with ema.applied():
        weights = engine.full_state_dict(model)
    if engine.is_main:
        torch.save(weights, args.output / "averaged.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="any file of some kilobytes or more")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--strategy", choices=["ddp", "zero", "fsdp"], default="ddp")
    parser.add_argument("--output", type=Path, default=Path("runs/pretrain"))
    main(parser.parse_args())
