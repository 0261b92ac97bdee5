import copy
import io
import pickle

import pytest
import torch

from samestep import optim
from tests.optim.problems import FORMATS, RULES, build, make_params, params_of, snapshot, train, weights


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resume(new, old, state=None, **options):
    for param, source in zip(params_of(new), params_of(old), strict=True):
        param.data.copy_(source)
    new.load_state_dict(state or saved(old), **options)
    return new


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rule", RULES)
def test_a_save_changes_no_byte(rule, format):
    unbroken = train(build(rule, format), 3)
    copies = [resume(build(rule, format), unbroken), copy.deepcopy(unbroken), pickle.loads(pickle.dumps(unbroken))]
    # Stepped first, it would spoil an optimizer that kept its tensors.
    copies.append(resume(build(rule, format), unbroken, unbroken.state_dict()))
    expected = snapshot(train(unbroken, range(3, 6)))
    assert all(snapshot(train(each, range(3, 6))) == expected for each in copies)


def test_the_step_count_stays_exact_past_float32():
    optimizer = train(build("adamw", "bf16+16-fp32"), 1)
    optimizer.state[optimizer.params[0]]["step"].fill_(2**24 + 1)
    resumed = train(resume(build("adamw", "bf16+16-fp32"), optimizer), 2)
    assert resumed.state[resumed.params[0]]["step"].item() == 2**24 + 3
    assert resumed.state[resumed.params[0]]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("target", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize("rule", ["amsgrad", "rmsprop-centered", "sgd-momentum"])
def test_state_loads_into_another_type(rule, source, target):
    old = train(build(rule, state_dtype=source), 10)
    new = resume(build(rule, state_dtype=target), old)
    assert new.memory() == train(build(rule, state_dtype=target), 1).memory()
    start = weights(old)
    expected, moved = (weights(train(each, range(10, 11))) - start for each in (old, new))
    assert (moved - expected).norm() / expected.norm() < (0.08 if target == torch.int8 else 0.005)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("source", "target"), [(32, 24), (24, 32)])
def test_master_bits_load_into_another_number(dtype, source, target):
    old = train(optim.AdamW(make_params([(99,)], dtype), master_bits=source), 3)
    new = resume(optim.AdamW(make_params([(99,)], dtype), master_bits=target), old)
    before, after = (each._conformed(each.param_groups[0], each.params[0]).read_weight() for each in (old, new))
    torch.testing.assert_close(after, before, rtol=torch.finfo(dtype).eps / 256, atol=1e-9)


@pytest.mark.parametrize("format", ["fp32", "fp32-int8"])
def test_state_goes_by_logical_index(format):
    old, new = (build("adamw", format, [(6, 8, 3, 3)]) for _ in range(2))
    new.params[0].data = new.params[0].data.contiguous(memory_format=torch.channels_last)
    resume(new, train(old, 3))
    assert snapshot(train(new, 2)) == snapshot(train(old, 2))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", {"amsgrad": True, "foreach": True}),
        ("AdamW", {"fused": True}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "foreach": True}),
    ],
)
def test_state_goes_to_torch_and_back(name, options):
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    optimizer = train(theirs(make_params(), lr=0.01, **options), 2)
    for steps, cls in (range(2, 4), ours), (range(4, 6), theirs), (range(6, 8), ours):
        optimizer = train(resume(cls(make_params()), optimizer), steps)
    torch.testing.assert_close(weights(optimizer), weights(train(theirs(make_params(), lr=0.01, **options), 8)))


def test_overrides_replace_stored_options_and_other_keys_survive():
    old = train(build("adamw"), 1)
    old.param_groups[0] |= {"initial_lr": 0.5, "name": "all", "eps": 0.25}
    old.state[old.params[0]]["mine"] = [1, torch.ones(2)]
    new = resume(build("adamw"), old, overrides={"lr": 0.125})
    assert [new.param_groups[0][key] for key in ("lr", "initial_lr", "name", "eps")] == [0.125, 0.5, "all", 0.25]
    assert new.state[new.params[0]]["mine"][0] == 1


def test_the_state_at_the_end_of_a_schedule_loads():
    old = build("adamw")
    scheduler = torch.optim.lr_scheduler.OneCycleLR(old, 0.1, total_steps=10, anneal_strategy="linear")
    for _ in range(10):
        train(old, 1)
        scheduler.step()
    assert resume(build("adamw"), old).get_lr() == old.get_lr() < 0


def test_a_state_from_before_the_first_step_loads():
    optimizer = resume(train(build("adamw"), 2), build("adamw"))
    assert snapshot(train(optimizer, 2)) == snapshot(train(build("adamw"), 2))


def edited(key, value, format="fp32"):
    state = saved(train(build("adamw", format), 1))
    state["state"][4][key] = value
    return state


@pytest.mark.parametrize(
    ("make_state", "overrides", "message"),
    [
        (dict, None, r"no \['state', 'param_groups'\]"),
        (lambda: saved(train(build("sgd-momentum"), 1)), None, "another kind of optimizer than AdamW"),
        (lambda: saved(train(build("lamb"), 1)), None, "another kind of optimizer than AdamW"),
        (lambda: saved(train(torch.optim.NAdam(make_params()), 1)), None, "another kind"),
        (lambda: saved(build("adamw", shapes=[(5,)])), None, "group 0 has 1 parameters, but here 6"),
        (lambda: edited("exp_avg", torch.zeros(64, 4)), None, r"parameter 'p4'.*'exp_avg' has shape \(64, 4\)"),
        (lambda: edited("exp_avg", torch.zeros(4, 64).long()), None, "'exp_avg' cannot be torch.int64"),
        (lambda: edited("exp_avg", 3), None, "'exp_avg' is a int"),
        (lambda: edited("exp_avg_sq", None), None, "'exp_avg_sq' is missing"),
        (lambda: edited("exp_avg_scale", None, "fp32-int8"), None, "'exp_avg_scale' is missing"),
        (lambda: edited("exp_avg_scale", torch.zeros(4, 2).bfloat16(), "fp32-int8"), None, "'exp_avg_scale' has"),
        (lambda: edited("step", torch.zeros(2)), None, "'step' must be one number"),
        (lambda: saved(build("adamw")), {"learning_rate": 1}, r"cannot override \['learning_rate'\]"),
        (lambda: saved(build("adamw")), {"lr": -1}, "Invalid learning rate"),
    ],
)
def test_a_wrong_state_is_refused_by_name_with_nothing_changed(make_state, overrides, message):
    optimizer = train(optim.AdamW([(f"p{index}", param) for index, param in enumerate(make_params())], lr=0.3), 2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make_state(), overrides=overrides)
    assert snapshot(optimizer) == before and optimizer.get_lr() == 0.3
