"""Tensors of every layout, and tensors that change between steps, against torch's result."""

import gc
import weakref

import pytest
import torch
from torch.nn import Parameter

from samestep import optim
from tests.optim.problems import FORMATS, RULES, build, gradients, make_params, set_grads, snapshot, train, weights


def both(scenario, name="AdamW", **options):
    """Plays a scenario with our optimizer and with torch's, and compares the tensors that it returns."""
    torch.testing.assert_close(
        *(
            scenario(lambda params, module=module: getattr(module, name)(params, lr=0.1, **options))
            for module in (optim, torch.optim)
        )
    )


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "odd stride of a dimension of 1": lambda x: x.as_strided(x.shape, (40, 8, 999, 1)),
}


@pytest.mark.parametrize("grad_layout", [*LAYOUTS, "expanded", "negated view"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_torchs_result(layout, grad_layout):
    lay_grad = (LAYOUTS | {"expanded": lambda x: x[:1, :1].expand_as(x), "negated view": torch._neg_view})[grad_layout]

    def scenario(make, lay=LAYOUTS[layout]):
        param = Parameter(lay(make_params([(6, 5, 1, 8)])[0].detach()))
        optimizer = make([param])
        for step in range(3):
            param.grad = lay_grad(gradients([param], step)[0])
            optimizer.step()
        return param

    both(scenario)
    # Blocks and their rounding go by logical index, so here the bytes do not depend on the layout at all.
    int8 = [
        scenario(lambda params: optim.AdamW(params, state_dtype=torch.int8), LAYOUTS[name])
        for name in (layout, "contiguous")
    ]
    assert torch.equal(*int8)


CHANGES = {
    "new memory": lambda p: setattr(p, "data", p.data.clone() * 2),
    "transposed in place": lambda p: setattr(p, "data", p.data.t()),
    "written to": lambda p: p.data.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_parameter_that_changes_between_steps(change):
    def scenario(make):
        optimizer = train(make(make_params([(9, 9), (4,)])), 2)
        CHANGES[change](optimizer.param_groups[0]["params"][0])
        return weights(train(optimizer, range(2, 4)))

    both(scenario)


def test_a_gradient_that_changes_its_layout_at_the_same_address():
    def scenario(make):
        optimizer = train(make(make_params([(9, 9)])), 2)
        (param,) = optimizer.param_groups[0]["params"]
        param.grad.t_()
        optimizer.step()
        return param

    both(scenario)


STATE_CHANGES = {
    "cleared": lambda state, p: state[p].clear(),
    "deleted": lambda state, p: state.pop(p),
    "replaced": lambda state, p: state.update({p: {key: value * 2 for key, value in state[p].items()}}),
    "one replaced": lambda state, p: state[p].update(exp_avg=torch.ones(9, 9).t()),
    "moved": lambda state, p: setattr(state[p]["exp_avg"], "data", state[p]["exp_avg"] * 3),
    "swapped": lambda state, p: state[p].update(exp_avg=state[p].pop("exp_avg")),
    "step set": lambda state, p: state[p].update(step=torch.tensor(50.0)),
    "annotated": lambda state, p: state[p].update(note="mine", mask=torch.ones(2)),
}


@pytest.mark.parametrize("change", STATE_CHANGES)
def test_the_next_step_uses_the_state_that_is_there_now(change):
    def scenario(make):
        params = make_params([(9, 9), (4,)])
        optimizer = train(make(params), 2)
        STATE_CHANGES[change](optimizer.state, params[0])
        return weights(train(optimizer, range(2, 5)))

    both(scenario)


def test_old_tensors_are_not_kept_alive():
    optimizer = train(build("adamw"), 2)
    old = [weakref.ref(optimizer.state[optimizer.params[0]]["exp_avg"]), weakref.ref(optimizer.params[0].grad)]
    optimizer.state.clear()
    optimizer.zero_grad()
    gc.collect()
    assert [reference() for reference in old] == [None, None]


def test_a_model_cast_between_steps_keeps_its_moments():
    optimizer, expected = train(build("adamw"), 3), train(build("adamw"), 6)
    for step, dtype in enumerate([torch.float64, torch.float16, torch.float32], 3):
        for param in optimizer.params:
            param.data, param.grad = param.data.to(dtype), None
        train(optimizer, range(step, step + 1))
    torch.testing.assert_close(weights(optimizer), weights(expected), rtol=0, atol=2e-3)


def test_a_resized_or_freed_parameter_is_refused():
    optimizer = train(build("adamw", shapes=[(8,)]), 1)
    (param,) = optimizer.params
    param.data = torch.zeros(1000)
    with pytest.raises(ValueError, match=r"parameter 0 .*'exp_avg' has shape \(8,\)"):
        optimizer.step()
    optimizer.state.clear()
    with pytest.raises(RuntimeError, match=r"parameter 0 is \(1000,\).*\(8,\)"):
        optimizer.step()
    train(optimizer, 1)
    param.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        optimizer.step()


def test_late_frozen_empty_and_mixed_parameters():
    def scenario(make):
        params = [*make_params([(6,), (6,), (6,)]), *make_params([(6,)], torch.float64)]
        params += make_params([(3, 2)], torch.complex64)
        optimizer = make([{"params": []}, {"params": params}])
        for step in range(104):
            set_grads(params, step, times=1 if step > 99 else 0.001)
            params[-1].grad *= 1 + 2j
            params[1].grad = None
            params[2].grad = params[2].grad if step >= 100 else None
            optimizer.step()
        assert params[1] not in optimizer.state
        assert optimizer.state[params[2]]["step"] == 4
        return params

    both(scenario)


def test_parameters_that_take_turns_to_have_gradients():
    def scenario(make):
        params = make_params([(4, 4), (4, 4), (7,), (4, 4)])
        optimizer = make(params)
        for step in range(1, 32):
            set_grads(params, step)
            for place, param in enumerate(params):
                param.grad = param.grad if step >> place & 1 else None
            optimizer.step()
        return params

    both(scenario)


def test_parameters_that_share_memory_are_each_applied():
    def scenario(make):
        (first,) = make_params([(600_000,)])
        return weights(train(make([first, Parameter(first.data), Parameter(first.data[1000:])]), 2))

    both(scenario, "SGD")


def test_a_tied_parameter_listed_twice_is_updated_once():
    (param,) = make_params([(8,)])
    with pytest.warns(UserWarning, match="duplicate"):
        twice = optim.AdamW([param, param], lr=0.01)
    set_grads([param], 0)
    twice.step()
    assert torch.equal(param, weights(train(build("adamw", shapes=[(8,)]), 1)))


@pytest.mark.parametrize("rule", ["sgd-momentum", "amsgrad", "rmsprop-centered"])
def test_a_flat_buffer_and_views_of_one_give_the_same_weights(rule):
    apart = build(rule)
    (cls, options), sizes = RULES[rule], [param.numel() for param in apart.params]
    flat = cls([Parameter(weights(apart))], **options)
    views = cls([Parameter(view) for view in weights(apart).split(sizes)], **options)
    assert flat.capabilities.flat_params
    for step in range(3):
        train(apart, range(step, step + 1))
        flat.params[0].grad = torch.cat([param.grad.flatten() for param in apart.params])
        for param, grad in zip(views.params, flat.params[0].grad.split(sizes), strict=True):
            param.grad = grad
        flat.step(), views.step()
    assert torch.equal(weights(flat), weights(apart)) and torch.equal(weights(views), weights(apart))


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("format", ["fp32", "bf16+8-int8"])
def test_a_gradient_may_have_another_type(format, grad_dtype):
    optimizer = build("adamw", format)
    for param, grad in zip(optimizer.params, gradients(optimizer.params, 0), strict=True):
        param.grad_dtype = grad_dtype
        param.grad = grad.to(grad_dtype)
    optimizer.step()
    assert snapshot(optimizer) == snapshot(train(build("adamw", format), 1))


@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"momentum": 0.9}])
def test_sgd_takes_sparse_gradients(options):
    def scenario(make):
        table, bias = make_params([(10, 4), (4,)])
        optimizer = make([table, bias])
        for rows in [1, 1, 5], [2, 5]:
            optimizer.zero_grad()
            (torch.nn.functional.embedding(torch.tensor(rows), table, sparse=True) + bias).square().sum().backward()
            optimizer.step()
        return table, bias

    both(scenario, "SGD", **options)


@pytest.mark.parametrize("rule", ["adamw", "rmsprop", "lamb"])
def test_the_others_refuse_sparse_gradients(rule):
    optimizer = train(build(rule, shapes=[(3, 3)]), 1)
    before = snapshot(optimizer)
    optimizer.params[0].grad = torch.eye(3).to_sparse()
    with pytest.raises(RuntimeError, match=r"does not support sparse gradients.*sparse=False"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("format", FORMATS)
def test_a_stale_graph_raises_after_a_step(format):
    optimizer = train(build("adamw", format, [(4,)]), 1)
    loss = optimizer.params[0].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (optim.AdamW, {"lr": -1}, "Invalid learning rate: -1.*0 or more"),
        (optim.LAMB, {"lr": float("nan")}, "Invalid learning rate"),
        (optim.LAMB, {"max_weight_norm": 0}, "max_weight_norm must be positive"),
        (optim.LAMB, {"betas": (0.9, 1.0)}, "index 1"),
        (optim.Adam, {"state_dtype": torch.uint8}, "state_dtype must be one of"),
        (optim.Adam, {"state_dtype": "int8"}, "state_dtype must be one of"),
        (optim.Adam, {"state_dtype": {"momentum": torch.int8}}, r"\['momentum'\].*exp_avg"),
        (optim.SGD, {"master_bits": 8}, "32, 24 or 16"),
        (optim.SGD, {"velocity_scale": 0}, "velocity_scale must be positive"),
        (optim.RMSprop, {"backend": "nccl"}, "backend must be one of"),
        (optim.RMSprop, {"max_grad_norm": 0}, "max_grad_norm"),
    ],
)
def test_bad_options_are_refused_by_name(cls, options, message):
    with pytest.raises(ValueError, match=message):
        cls(make_params(), **options)
    optimizer = cls(make_params())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": make_params(), **options})
    assert len(optimizer.param_groups) == 1
