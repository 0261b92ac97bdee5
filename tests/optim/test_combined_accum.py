"""SGD that adds gradients to the velocity as they arrive, against torch's SGD on their sum."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist

from samestep import optim
from tests.optim.problems import gradients, make_params, params_of, weights

OPTIONS = {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}


def backward(optimizer, step, micro_batch, times=1):
    """The first parameter is used by one micro-batch of every other step, and the second never."""
    params = params_of(optimizer)
    pairs = list(zip(params, gradients(params, 10 * step + micro_batch), strict=True))
    used = pairs[2:] + (pairs[:1] if micro_batch == 1 and step % 2 else [])
    (sum((param * grad).sum() for param, grad in used) * times).backward()


def run(optimizer, micro_batches=range(3), times=1, before_step=lambda: None):
    for step in range(4):
        optimizer.zero_grad()
        for micro_batch in micro_batches:
            backward(optimizer, step, micro_batch, times)
        before_step()
        optimizer.step()
    return weights(optimizer)


@pytest.mark.parametrize("options", [OPTIONS, {"lr": 0.1}, OPTIONS | {"maximize": True}])
def test_matches_torch_with_no_gradient_buffer(options):
    optimizer = optim.SGD(make_params(), combined_accum=True, velocity_scale=8.0, **options)
    optimizer.absorb_scale = 16.0

    def no_gradients():
        assert all(param.grad is None for param in optimizer.params)

    torch.testing.assert_close(
        run(optimizer, times=16, before_step=no_gradients), run(torch.optim.SGD(make_params(), **options))
    )


def test_a_copy_absorbs_even_for_a_thawed_parameter():
    params = make_params()
    params[3].requires_grad_(False)
    optimizer = copy.deepcopy(optim.SGD(params, combined_accum=True, state_dtype=torch.bfloat16, **OPTIONS))
    assert not optimizer.params[3].requires_grad
    optimizer.params[3].requires_grad_()
    optimizer.load_state_dict(optimizer.state_dict())
    backward(optimizer, 0, 0, times=0)
    assert optimizer.params[3].grad is None


def test_a_narrow_velocity_follows_torch():
    optimizer = optim.SGD(make_params(), combined_accum=True, state_dtype=torch.bfloat16, **OPTIONS)
    torch.testing.assert_close(run(optimizer), run(torch.optim.SGD(make_params(), **OPTIONS)), rtol=0, atol=0.02)


def test_a_discarded_optimizer_stops_taking_gradients():
    (param,) = make_params([(3,)])
    optim.SGD([param], combined_accum=True)
    gc.collect()
    param.sum().backward()
    assert param.grad is not None


def on_a_worker(shares, by_group):
    optimizer = optim.SGD(make_params(), combined_accum=True, **OPTIONS)
    if by_group:
        optimizer.group = dist.group.WORLD
        return run(optimizer, shares[dist.get_rank()])
    return run(optimizer, shares[dist.get_rank()], times=2, before_step=optimizer.all_reduce_grads)


@pytest.mark.parametrize("by_group", [True, False])
@pytest.mark.parametrize("shares", [([0], [1, 2]), ([0, 1, 2], [])])
def test_workers_end_as_if_their_gradients_were_summed(pool, shares, by_group):
    first, second = pool(2, on_a_worker, shares, by_group)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, run(torch.optim.SGD(make_params(), **OPTIONS)))


def test_what_cannot_work_is_refused():
    for options in {"max_grad_norm": 1.0}, {"nesterov": True, "momentum": 0.9}:
        with pytest.raises(ValueError, match=f"combined_accum.*{next(iter(options))}"):
            optim.SGD(make_params(), combined_accum=True, **options)
    optimizer = optim.SGD(make_params(), combined_accum=True)
    backward(optimizer, 0, 0)
    for call in lambda: optimizer.step(scale=2), lambda: optimizer.clip_grad_norm(1), optimizer.zero_grad:
        with pytest.raises(ValueError, match="combined_accum"):
            call()
