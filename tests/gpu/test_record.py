"""The run's record on a GPU, where its numbers are read some steps late."""

import json

import pytest
import torch
import torch.nn.functional as F

import samestep
from samestep.optim import AdamW
from tests.gpu import training
from tests.gpu.watch import keep_busy, never_waiting

pytestmark = pytest.mark.gpu


def train(run, steps, best=None, watched=range(0)):
    engine = samestep.Engine(seed=0, check_every=None)
    model = engine.prepare_model(training.model())
    optimizer = engine.prepare_optimizer(AdamW(model.parameters()))
    loader = engine.prepare_data_loader(training.loader(), micro_batch_size=8)
    engine.checkpoint(run, best=best)
    results, loop = [], engine.steps(loader, max_steps=steps, progress=False)
    for index in range(steps + 1):
        with never_waiting() if index in watched else torch.enable_grad():
            if (step := next(loop, None)) is None:
                break
            keep_busy()
            for x, y in step:
                engine.backward(loss := F.mse_loss(model(x), y))
                engine.log({"again": loss}, weight=torch.full((), len(x), device="cuda"))
            results.append(engine.step(optimizer, clip_norm=1.0))
    return results, torch.nn.utils.get_total_norm(model.parameters()).item()


def test_recording_and_logging_never_wait_for_the_gpu(tmp_path):
    results, norm = train(tmp_path, 8, watched=range(5, 8))
    rows = samestep.read_record(tmp_path)
    assert [(row["loss"], row["grad_norm"]) for row in rows] == [(each.loss, each.grad_norm) for each in results]
    assert [row["again"] for row in rows] == pytest.approx([each.loss for each in results], rel=1e-6)
    assert rows[-1]["weight_norm"] == pytest.approx(norm, rel=1e-6)


def test_the_best_step_is_saved_at_that_step(tmp_path):
    results, _ = train(tmp_path, 6, best="again")
    lowest = min(range(6), key=lambda index: results[index].loss)
    assert json.loads((tmp_path / "best" / "manifest.json").read_text())["step"] == lowest + 1
