"""Checkpoints of state that is on a GPU."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from samestep import Engine
from samestep.checkpoint.staging import Staging
from samestep.optim import AdamW

pytestmark = pytest.mark.gpu


def train(directory, steps):
    """Returns the state, and the most device memory that the resume took beyond what it kept."""
    engine = Engine(seed=0, precision="bf16-true")
    model = engine.prepare_model(nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))))
    model[0].requires_grad_(False)
    optimizer = engine.prepare_optimizer(AdamW(model[1:].parameters()))
    loader = engine.prepare_data_loader(DataLoader(torch.randn(32, 512), 8))
    average = torch.zeros(512, device=engine.device)
    torch.cuda.reset_peak_memory_stats()
    engine.checkpoint(directory, extra={"ema": {"bias": average}})
    passing = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    for step in engine.steps(loader, max_steps=steps, progress=False):
        if step.index == 1:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
        for x in step:
            engine.backward(model(x).square().mean())
        engine.step(optimizer)
        average.lerp_(model[0].bias.detach().float(), 0.5)
    return (model.state_dict(), average), passing


def test_a_resume_brings_back_the_loops_changes_and_holds_the_state_once(tmp_path):
    train(tmp_path / "broken", 3)
    found, passing = train(tmp_path / "broken", 6)
    torch.testing.assert_close(found, train(tmp_path / "unbroken", 6)[0], rtol=0, atol=0)
    state_bytes = 8 * 512 * 512 * 10
    assert passing < state_bytes / 4


def test_staging_is_pinned_and_holds_each_tensor():
    tensors = {str(rows): torch.randn(rows, 129, device="cuda").t() for rows in (1, 33, 1025)}
    copies = Staging().copy(tensors)
    assert all(copy.is_pinned() and torch.equal(copy, tensors[name].cpu()) for name, copy in copies.items())
