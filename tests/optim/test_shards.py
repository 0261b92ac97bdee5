"""A worker that holds some rows, or a DTensor's shard, stores the bytes that one process would."""

import pytest
import torch
import torch.distributed as dist

from tests.optim.problems import FORMATS, RULES, build, gradients, make_params, snapshot, train

SHAPES = [(7, 147), (9,), (5, 8, 3, 3), (1, 64)]
SHARDED_FORMATS = ["fp32", "bf16+8-int8", "bf16-fp16"]


def with_rows(rule, format, cut):
    optimizer = build(rule, format, SHAPES)
    optimizer.params[2].data = optimizer.params[2].data.contiguous(memory_format=torch.channels_last)
    optimizer.rows = {param: cut(len(param)) for param in optimizer.params if cut}
    return optimizer


@pytest.mark.parametrize("format", SHARDED_FORMATS)
@pytest.mark.parametrize("rule", [name for name, (cls, _) in RULES.items() if cls.elementwise])
@pytest.mark.parametrize("cut", [lambda n: range(n // 2), lambda n: range(n // 2, n)], ids=["first", "second"])
def test_rows_get_the_bytes_of_the_whole(rule, format, cut):
    whole, part = train(with_rows(rule, format, None), 3), train(with_rows(rule, format, cut), 3)
    untouched = make_params(SHAPES, FORMATS[format][0])
    for param, expected, start in zip(part.params, whole.params, untouched, strict=True):
        rows = slice(part.rows[param].start, part.rows[param].stop)
        start.data[rows] = expected[rows]
        assert torch.equal(param, start)
        state = {key: value[rows] if value.dim() else value for key, value in whole.state[expected].items()}
        torch.testing.assert_close(part.state.get(param, {}), state if part.rows[param] else {}, rtol=0, atol=0)

    before = snapshot(part)
    for state in part.state_dict(), whole.state_dict():
        part.load_state_dict(state)
        assert snapshot(part) == before


def on_a_mesh(rule, format, options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    (cls, rule_options), (dtype, format_options) = RULES[rule], FORMATS[format]
    whole = make_params(SHAPES, dtype)

    def spread(tensors):
        placements = Shard(0), Replicate(), Shard(0), Shard(0)
        return [distribute_tensor(x.detach(), mesh, [each]) for x, each in zip(tensors, placements, strict=True)]

    def gathered(tensor):
        if not isinstance(tensor, DTensor):
            return tensor
        pieces = [None] * dist.get_world_size()
        dist.all_gather_object(pieces, tensor.to_local().detach())
        joined = torch.cat(pieces) if tensor.placements[0].is_shard() else pieces[0]
        assert joined.shape == tensor.shape
        return joined

    params, state = [torch.nn.Parameter(tensor) for tensor in spread(whole)], None
    for steps in range(2), range(2, 4):
        optimizer = cls(params, **rule_options | format_options | options)
        if state:
            optimizer.load_state_dict(state)
        for step in steps:
            for param, grad in zip(params, spread(gradients(whole, step)), strict=True):
                param.grad = grad
            optimizer.step()
        state = optimizer.state_dict()
    assert all(
        isinstance(value, DTensor) for values in state["state"].values() for value in values.values() if value.dim()
    )
    states = [{key: gathered(value) for key, value in optimizer.state[param].items()} for param in params]
    return [gathered(param) for param in params], states, optimizer.clip_grad_norm(1.0)


@pytest.mark.parametrize(
    ("rule", "format", "options"),
    [
        *((rule, format, {}) for rule in ("adamw", "rmsprop-centered") for format in SHARDED_FORMATS),
        ("lamb", "fp32", {}),
        ("sgd-momentum", "fp32", {"max_grad_norm": 1.0}),
    ],
)
def test_dtensors_get_the_bytes_of_the_whole_and_global_norms(pool, rule, format, options):
    whole = train(build(rule, format, SHAPES, **options), 4)
    expected = whole.params, [whole.state[param] for param in whole.params], whole.clip_grad_norm(1.0)
    tolerance = {} if rule == "lamb" or options else {"rtol": 0, "atol": 0}
    for result in pool(2, on_a_mesh, rule, format, options):
        torch.testing.assert_close(result, expected, **tolerance)
