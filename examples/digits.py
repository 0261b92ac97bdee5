"""A CNN with BatchNorm, dropout and augmentation on scikit-learn's digits. Needs scikit-learn.

    python examples/digits.py
    torchrun --nproc-per-node 2 examples/digits.py
    python examples/digits.py --ray-workers 2

All three end with the same weights, to the bit. Give each its own --output, or it resumes the one before.
The images are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, in the UCI repository.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep
from samestep.optim import SGD


class Shifted(TensorDataset):
    """Moves each image by up to a pixel. The engine seeds the draw, whichever process makes it."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        top, left = torch.randint(3, (2,)).tolist()
        return F.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8], label


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
    )


def train(config):
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    training, held_out = Shifted(images[:1500], labels[:1500]), TensorDataset(images[1500:], labels[1500:])

    engine = samestep.Engine(seed=0, bitwise=True)
    model = engine.prepare_model(cnn())
    optimizer = engine.prepare_optimizer(SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4))
    loader = engine.prepare_data_loader(DataLoader(training, batch_size=64, shuffle=True), micro_batch_size=16)
    held_out_loader = engine.prepare_data_loader(DataLoader(held_out, batch_size=128))
    steps = config["epochs"] * len(loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / steps)
    engine.checkpoint(config["output"], every=100, extra={"scheduler": scheduler}, best=("accuracy", "max"))

    def measure(batch):
        x, y = batch
        return {"accuracy": (model(x).argmax(1) == y).float().mean()}

    for step in engine.steps(loader, epochs=config["epochs"]):
        for x, y in step:
            engine.backward(F.cross_entropy(model(x), y))
        engine.step(optimizer)
        scheduler.step()
        if step.ends_epoch:
            engine.log(scores := engine.evaluate(held_out_loader, measure))
            right = round(scores["accuracy"] * len(held_out))
            engine.print(f"epoch {step.epoch}: {right} of {len(held_out)} held-out digits right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("runs/digits"))
    parser.add_argument("--ray-workers", type=int, metavar="N", help="run under Ray Train, on N workers")
    args = parser.parse_args()
    config = {"epochs": args.epochs, "output": str(args.output.resolve())}  # Ray's workers have another directory.
    if args.ray_workers:
        from ray.train import ScalingConfig
        from ray.train.torch import TorchTrainer

        scaling = ScalingConfig(num_workers=args.ray_workers, use_gpu=torch.cuda.is_available())
        TorchTrainer(train, train_loop_config=config, scaling_config=scaling).fit()
    else:
        train(config)
