"""A small problem, trained by the engine and by a plain loop."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from samestep import Engine
from samestep.optim import SGD

OPTIONS = {"lr": 0.1, "momentum": 0.9}
CLIP = 0.5


def model(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Dropout(dropout), nn.Linear(256, 4))


def loader(**options):
    """The last batch is short."""
    x = torch.randn(100, 64, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x[:, :4].sin()), batch_size=32, **options)


def plain_weights(autocast=None, epochs=2):
    net = model().cuda()
    optimizer = torch.optim.SGD(net.parameters(), **OPTIONS)
    scaler = torch.amp.GradScaler("cuda", enabled=autocast == torch.float16)
    for x, y in [*loader()] * epochs:
        with torch.autocast("cuda", autocast) if autocast else nullcontext():
            output = net(x.cuda())
        scaler.scale(F.mse_loss(output.float(), y.cuda())).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return {key: value.cpu() for key, value in net.state_dict().items()}


def engine_weights(
    *, micro_batch_size=None, dropout=0.0, epochs=2, directory=None, watch=nullcontext, weigh=None, **options
):
    engine = Engine(seed=0, **options)
    net = engine.prepare_model(model(dropout))
    optimizer = engine.prepare_optimizer(SGD(net.parameters(), **OPTIONS))
    batches = engine.prepare_data_loader(loader(), micro_batch_size=micro_batch_size)
    if directory is not None:
        engine.checkpoint(directory)
    for step in engine.steps(batches, epochs=epochs, progress=False):
        with watch():
            for x, y in step:
                engine.backward(F.mse_loss(net(x), y), weight=weigh and weigh(y))
            engine.step(optimizer, clip_norm=CLIP)
    return {key.removeprefix("module."): value.cpu() for key, value in engine.full_state_dict(net).items()}


def assert_trained_alike(weights, expected, tolerance=1e-4):
    """The difference is small beside what the training changed."""
    for key, start in model().state_dict().items():
        assert (weights[key].float() - expected[key]).norm() < tolerance * (expected[key] - start).norm(), key
