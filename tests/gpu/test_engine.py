"""The engine on one GPU."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from samestep import Engine
from samestep.data.transfer import prefetched
from samestep.optim import AdamW
from tests.gpu import training
from tests.gpu.watch import captured, keep_busy, never_waiting

pytestmark = pytest.mark.gpu


def test_waiting_is_noticed():
    with pytest.raises(RuntimeError, match="synchroniz"), never_waiting():
        torch.ones(1, device="cuda").item()


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("fp32", None, 1e-4), ("fp16", torch.float16, 2**-7), ("bf16", torch.bfloat16, 2**-4)],
)
def test_each_precision_trains_as_torchs_own_loop_does_and_never_waits(precision, dtype, tolerance):
    """The 16-bit tolerances are 8 units in the last place: micro-batches round their gradients apart."""
    weights = training.engine_weights(precision=precision, micro_batch_size=8, watch=never_waiting)
    training.assert_trained_alike(weights, training.plain_weights(dtype), tolerance)


def test_a_weight_that_is_counted_on_the_gpu_is_not_read():
    weights = training.engine_weights(micro_batch_size=12, watch=never_waiting, weigh=lambda y: y.isfinite().sum())
    training.assert_trained_alike(weights, training.plain_weights())


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16), ("bf16-true", torch.bfloat16)]
)
def test_layers_compute_in_16_bits_and_the_output_is_fp32(precision, dtype):
    model, seen = Engine(precision=precision).prepare_model(training.model()), []
    model[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    assert model(torch.ones(2, 64, device="cuda")).dtype == torch.float32
    assert seen == [dtype]


def prepared(**options):
    engine = Engine(seed=0, **options)
    model = engine.prepare_model(training.model())
    lr = torch.tensor(0.01, device="cuda")
    return engine, model, engine.prepare_optimizer(AdamW(model.parameters(), lr=lr))


def test_an_overflow_skips_the_step_and_halves_the_scale_without_waiting():
    engine, model, optimizer = prepared(precision="fp16")
    x, results, weights = torch.ones(4, 64, device="cuda"), [], []
    with never_waiting():
        for factor in (1e-3, math.inf, 1e-3):
            engine.backward(model(x).mean() * factor)
            results.append(engine.step(optimizer))
            weights.append(model[0].weight.detach().clone())
    assert [(each.skipped, each.loss_scale) for each in results] == [(False, 2**16), (True, 2**16), (False, 2**15)]
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[1], weights[2])


def test_a_whole_captured_step_matches_ordinary_ones():
    def run(capture):
        engine, model, optimizer = prepared(loss_scale="dynamic")
        x, y = (tensor.cuda() for tensor in next(iter(training.loader())))
        factor = torch.ones((), device="cuda")

        def step():
            engine.backward(F.mse_loss(model(x), y) * factor)
            return engine.step(optimizer, clip_norm=0.5)

        graph, result = captured(step) if capture else (None, step())
        reports = []
        for lr, value in ((0.02, 1.0), (0.02, math.inf), (0.001, 2.0)):
            optimizer.set_lr(lr)
            factor.fill_(value)
            if capture:
                graph.replay()
            else:
                result = step()
            reports.append((result.loss, result.skipped, result.loss_scale))
        return reports, model.state_dict()

    torch.testing.assert_close(run(True), run(False))


def test_a_resumed_run_has_the_bytes_of_an_unbroken_one(tmp_path):
    options = {"precision": "fp16", "bitwise": True, "micro_batch_size": 8, "dropout": 0.2}
    training.engine_weights(epochs=1, directory=tmp_path, **options)
    resumed = training.engine_weights(directory=tmp_path, **options)
    torch.testing.assert_close(resumed, training.engine_weights(**options), rtol=0, atol=0)


class Boxed(SimpleNamespace):
    def to(self, device):
        return Boxed(inside=[tensor.to(device, non_blocking=True) for tensor in self.inside])


def test_prefetched_batches_are_not_overwritten_while_a_slow_stream_reads_them():
    def batch(number):
        tensor = torch.full((1 << 20,), float(number)).pin_memory()
        return {"plain": tensor, "nested": (Boxed(inside=[tensor]),)}

    totals = []
    for each in prefetched([batch(number) for number in range(8)], torch.device("cuda", 0)):
        keep_busy()
        totals.append(each["plain"].mean() + each["nested"][0].inside[0].mean())
    assert torch.stack(totals).tolist() == [2.0 * number for number in range(8)]


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"pin_memory": True, "num_workers": 1}])
def test_a_prepared_loader_gives_its_batches_on_the_gpu(options):
    batches = list(Engine().prepare_data_loader(training.loader(**options)))
    assert all(tensor.is_cuda for batch in batches for tensor in batch)
    torch.testing.assert_close(batches, list(training.loader()), rtol=0, atol=0, check_device=False)


def test_a_profile_has_the_kernels_and_copies_on_a_stream_of_their_own(tmp_path):
    engine, model, optimizer = prepared()
    loader = engine.prepare_data_loader(training.loader(pin_memory=True), micro_batch_size=8)
    with engine.profile(tmp_path):
        for step in engine.steps(loader, epochs=1, progress=False):
            for x, y in step:
                engine.backward(F.mse_loss(model(x), y))
            engine.step(optimizer)
    assert "update" in (tmp_path / "summary.txt").read_text()
    events = json.loads((tmp_path / "worker-0.json").read_text())["traceEvents"]
    if not (kernels := [event for event in events if event.get("cat") == "kernel"]):
        pytest.skip("this machine does not let the profiler trace the GPU")
    updates = [event["args"]["stream"] for event in kernels if event["name"] == "update"]
    copies = {event["args"]["stream"] for event in events if event.get("name", "").startswith("Memcpy HtoD")}
    assert len(updates) == len(loader)
    assert copies - set(updates)
