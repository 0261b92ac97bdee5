"""Each rule against torch's optimizer, and against its formula written out in float64."""

import pytest
import torch

from samestep import optim
from tests.optim.problems import RULES, build, gradients, make_params, snapshot, train, weights

TORCH_OPTIONS = [
    *(("SGD", options) for options in [
        {"lr": 0.01},
        {"lr": torch.tensor(0.01, dtype=torch.float64), "weight_decay": 0.1, "maximize": True},
        {"lr": 0.01, "momentum": 0.9},
        {"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    ]),
    *((name, options) for name in ("Adam", "AdamW") for options in [
        {},
        {"lr": torch.tensor(0.01, dtype=torch.float64), "betas": (0.8, 0.95), "eps": 1e-3},
        {"weight_decay": 0.1, "amsgrad": True, "betas": (0.9, 0.9)},
        {"weight_decay": 0.1, "maximize": True},
    ]),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    *(("RMSprop", options) for options in [
        {},
        {"alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "maximize": True},
        {"momentum": 0.9},
        {"centered": True},
        {"centered": True, "momentum": 0.5},
    ]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "options"), TORCH_OPTIONS, ids=str)
def test_as_close_to_float64_as_torch_over_100_steps(name, options):
    def run(module, dtype):
        params = make_params([(100, 70), (3000,)], dtype)
        return weights(train(getattr(module, name)([{"params": params[:1]}, {"params": params[1:]}], **options), 100))

    exact = run(torch.optim, torch.float64)
    ours, theirs = ((run(module, torch.float32) - exact).norm() for module in (optim, torch.optim))
    # Both errors are sums of a million roundings, so two equally good implementations differ by a few percent.
    assert 0 < ours <= 1.1 * theirs
    torch.testing.assert_close(run(optim, torch.float64), exact, rtol=0, atol=1e-11)


def sgd_formula(w, gradients, lr, momentum, weight_decay, **_):
    v = 0
    for g in gradients:
        v = momentum * v + g + weight_decay * w
        w = w - lr * v
    return w


def adam_formula(w, gradients, lr, weight_decay, bias_correction, lamb=False, max_weight_norm=None):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        m_hat, v_hat = (m / (1 - 0.9**t), v / (1 - 0.999**t)) if bias_correction else (m, v)
        u = m_hat / (v_hat.sqrt() + 1e-8) + weight_decay * w
        trust = min(w.norm(), max_weight_norm or torch.inf) / u.norm() if lamb and w.norm() and u.norm() else 1
        w = w - lr * trust * u
    return w


def lamb_formula(w, gradients, **options):
    return adam_formula(w, gradients, lamb=True, **options)


def tf_rmsprop_formula(w, gradients, lr, eps, momentum, centered, **_):
    square, mean, buffer = 1, 0, 0
    for g in gradients:
        square, mean = 0.99 * square + 0.01 * g**2, 0.99 * mean + 0.01 * g
        buffer = momentum * buffer + lr * g / (square - centered * mean**2 + eps).sqrt()
        w, lr = w - buffer, lr * 0.9
    return w


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize(
    ("cls", "formula", "options"),
    [
        (optim.SGD, sgd_formula, {"momentum": 0.9, "weight_decay": 0.1, "velocity_scale": 1024.0}),
        (optim.AdamW, adam_formula, {"weight_decay": 0.1, "bias_correction": True}),
        (optim.AdamW, adam_formula, {"weight_decay": 0.1, "bias_correction": False}),
        (optim.Adam, adam_formula, {"weight_decay": 0, "bias_correction": False}),
        (optim.LAMB, lamb_formula, {"weight_decay": 0.1, "bias_correction": True}),
        (optim.LAMB, lamb_formula, {"weight_decay": 0, "bias_correction": False, "max_weight_norm": 3.0}),
        (optim.RMSprop, tf_rmsprop_formula, {"eps": 0.1, "momentum": 0, "centered": False, "tf_variant": True}),
        (optim.RMSprop, tf_rmsprop_formula, {"eps": 0.1, "momentum": 0.9, "centered": True, "tf_variant": True}),
    ],
)
def test_follows_its_formula(cls, formula, options, backend):
    params = make_params()
    params[0].data.zero_()
    start = [param.detach().double() for param in params]
    optimizer = cls(params, lr=0.01, backend=backend, **options)
    for step in range(20):
        train(optimizer, range(step, step + 1))
        # Only a changing rate tells whether it is inside the momentum buffer.
        optimizer.set_lr(optimizer.get_lr() * (0.9 if cls is optim.RMSprop else 1))
    by_param = zip(*(gradients(start, step) for step in range(20)), strict=True)
    for param, w, grads in zip(params, start, by_param, strict=True):
        torch.testing.assert_close(param.double(), formula(w, grads, lr=0.01, **options), rtol=0, atol=3e-6)


def test_lamb_leaves_a_tensor_alone_whose_update_is_zero():
    param = torch.nn.Parameter(torch.ones(5))
    param.grad = torch.zeros(5)
    optim.LAMB([param], weight_decay=0).step()
    assert torch.equal(param, torch.ones(5))


@pytest.mark.parametrize("rule", ["sgd", "adamw", "rmsprop"])
def test_an_infinite_weight_stays_infinite_without_decay(rule):
    optimizer = build(rule, shapes=[(3,)], weight_decay=0)
    optimizer.params[0].data[1] = -torch.inf
    assert weights(train(optimizer, 2)).isfinite().tolist() == [True, False, True]
    assert weights(optimizer)[1] == -torch.inf


def test_changing_velocity_scale_converts_the_velocity_and_not_the_result():
    plain, scaled = build("sgd-momentum"), build("sgd-momentum", velocity_scale=4.0)
    for steps, velocity_scale in (range(3), 4.0), (range(3, 6), 256.0), (range(6, 9), 0.5):
        scaled.param_groups[0]["velocity_scale"] = velocity_scale
        scaled.load_state_dict(scaled.state_dict())
        assert torch.equal(weights(train(scaled, steps)), weights(train(plain, steps)))
        stored, velocity = (each.state[each.params[0]]["momentum_buffer"] for each in (scaled, plain))
        assert torch.equal(stored, velocity * velocity_scale)


def test_velocity_scale_keeps_a_float16_velocity_out_of_underflow():
    def error(velocity_scale):
        param = torch.nn.Parameter(torch.zeros(256))
        optimizer = optim.SGD([param], lr=1, momentum=0.9, state_dtype=torch.float16, velocity_scale=velocity_scale)
        param.grad = torch.full((256,), 1e-9)
        for _ in range(50):
            optimizer.step()
        return (param / -sum(1e-8 * (1 - 0.9**t) for t in range(1, 51)) - 1).abs().max()

    assert error(2.0**20) < 0.01 < 0.5 < error(1.0)


def test_momentum_switched_on_later_starts_undamped_as_in_torch():
    results = []
    for module in optim, torch.optim:
        optimizer = train(module.SGD(make_params(), lr=0.1, dampening=0.5), 2)
        optimizer.param_groups[0]["momentum"] = 0.9
        results.append(weights(train(optimizer, range(2, 5))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("rule", RULES)
def test_changing_any_number_compiles_nothing(rule, monkeypatch):
    optimizer = train(build(rule), 1)
    before, group = snapshot(optimizer), optimizer.param_groups[0]
    monkeypatch.setattr("samestep.kernels.cpu_loops.source", None)
    for key, value in group.items():
        if isinstance(value, float) and key != "stored_velocity_scale":
            group[key] = value * 0.5
    group |= {"weight_decay": 0.3, "maximize": True} | ({"betas": (0.5, 0.6)} if "betas" in group else {})
    if "velocity_scale" in group:
        group["velocity_scale"] = 1.0
    assert snapshot(train(optimizer, 1)) != before
