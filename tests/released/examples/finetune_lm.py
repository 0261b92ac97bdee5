"""Fine-tunes distilgpt2 on Python's documentation, or on a text file of yours. Needs transformers.

    python examples/finetune_lm.py
    torchrun --nproc-per-node 2 examples/finetune_lm.py --strategy zero

Kill it and start it again, on any number of workers: it goes on from its last checkpoint.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import samestep
from samestep.optim import AdamW

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a directory")
parser.add_argument("--text", type=Path, help="a UTF-8 file with a blank line between paragraphs")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=16, help="paragraphs in each step, over all workers")
parser.add_argument("--micro-batch-size", type=int, default=4)
parser.add_argument("--max-tokens", type=int, default=128, help="longer paragraphs are cut")
parser.add_argument("--precision", default="fp32")
parser.add_argument("--strategy", default="auto")
parser.add_argument("--output", type=Path, default=Path("runs/finetune_lm"))
args = parser.parse_args()

text = args.text.read_text(encoding="utf-8") if args.text else "\n\n".join(topics.values())
# Without repeats, so that no held-out paragraph is also trained on.
paragraphs = list(dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) >= 8))
if len(paragraphs) < 20:
    parser.error(f"--text needs 20 paragraphs of 8 words or more, and has {len(paragraphs)}")
held_out = paragraphs[::20]
training = [paragraph for number, paragraph in enumerate(paragraphs) if number % 20]

engine = samestep.Engine(precision=args.precision, strategy=args.strategy, seed=0)
with engine.main_first():  # One download, not one for each worker.
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def collate(samples):
    """Runs on each micro-batch, which is padded only to its own longest paragraph."""
    return tokenizer(samples, padding=True, truncation=True, max_length=args.max_tokens, return_tensors="pt")


def loss_and_tokens(batch):
    """The mean loss over the tokens that are not padding, and how many those are."""
    real = batch["attention_mask"][:, 1:]
    targets = batch["input_ids"][:, 1:].masked_fill(real == 0, -100)
    logits = model(**batch, use_cache=False).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()), real.sum()


@torch.no_grad()
def perplexity():
    model.eval()
    total = count = 0
    for batch in held_out_loader:
        loss, tokens = loss_and_tokens(batch)
        if not engine.is_filler:
            total, count = total + loss.item() * tokens.item(), count + tokens.item()
    model.train()
    return math.exp(engine.mean(total / max(count, 1), weight=count))


model = engine.prepare_model(model)
optimizer = engine.prepare_optimizer(AdamW(model.parameters(), lr=1e-4, state_dtype=torch.int8))
scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
loader = engine.prepare_data_loader(
    DataLoader(training, args.batch_size, shuffle=True, collate_fn=collate), micro_batch_size=args.micro_batch_size
)
held_out_loader = engine.prepare_data_loader(
    DataLoader(held_out, args.micro_batch_size, collate_fn=collate), batch_size_is="per_worker"
)
first = engine.checkpoint(args.output / "checkpoints", every=50, keep=1, extra={"scheduler": scheduler})
engine.print(f"held-out perplexity at step {first}: {perplexity():.3f}")

for step in engine.steps(loader, max_steps=args.steps):
    for batch in step:
        loss, tokens = loss_and_tokens(batch)
        engine.backward(loss, weight=tokens)  # Every token counts the same, however the batch is split.
    engine.step(optimizer, clip_norm=1.0)
    scheduler.step()

engine.print(f"held-out perplexity at the end: {perplexity():.3f}")
engine.print(f"optimizer state on this worker: {optimizer.memory() / model.num_parameters():.2f} bytes per parameter")
weights = engine.full_state_dict(model)  # All workers take part, and one writes.
if engine.is_main:
    model.save_pretrained(args.output / "model", state_dict=weights)
    tokenizer.save_pretrained(args.output / "model")
