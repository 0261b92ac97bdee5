"""Each format's conversions, against torch's own and against their stated precision."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samestep.kernels import rules
from samestep.kernels.formats import BLOCK, Block, Half, HalfRoot, HalfState, Plain, Split
from samestep.kernels.kernel import Kernel
from samestep.kernels.plan import Job, Plan

FP32 = Plain(torch.float32)
HALVES = [torch.bfloat16, torch.float16]
EVERY_FORMAT = [
    *(format(dtype) for format in (Half, HalfState) for dtype in HALVES),
    *(Split(dtype, rest) for dtype in HALVES for rest in (torch.int16, torch.int8)),
    HalfRoot(torch.float16),
    Block(signed=True),
    Block(signed=False),
]


def convert(source, old, new, backend=None):
    rows, width = source[0].shape
    target = [torch.empty(rows, -(-width // BLOCK) if p.per_block else width, dtype=p.dtype) for p in new.parts]
    kernel, tensors = Kernel(rules.convert, (("target", new), ("source", old))), [*target, *source]
    Plan([Job(kernel, range(len(tensors)))], tensors, backend).run(tensors, {"factor": 1, "salt": 0})
    return target


def round_trip(values, format, backend=None):
    return convert(convert([values], FP32, format, backend), format, FP32, backend)[0]


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_value_converts_as_in_torch_and_back(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[None]
    (wide,) = convert([values], Half(dtype), FP32)
    torch.testing.assert_close(wide, values.float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(convert([wide], FP32, Half(dtype))[0], values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "exponents"), [(torch.bfloat16, (-120, 120)), (torch.float16, (-14, 15))])
def test_sixteen_more_bits_are_exact_and_the_weight_is_the_nearest(dtype, exponents):
    generator = torch.Generator().manual_seed(0)
    values = torch.empty(2, 50_000).uniform_(*exponents, generator=generator).exp2() * torch.tensor([[1], [-1]])
    format = Split(dtype, torch.int16)
    assert torch.equal(round_trip(values, format), values)
    assert torch.equal((convert([values], FP32, format)[0] - values).abs(), (values.to(dtype) - values).abs())


@pytest.mark.parametrize("value", [1.2345678, 3.3e-7, 1000.1])
@pytest.mark.parametrize("format", EVERY_FORMAT, ids=repr)
def test_rounding_is_unbiased_and_goes_to_a_neighbour(format, value):
    values = torch.full((400, 128), value)
    rounded = round_trip(values, format).double()
    low, high = rounded.min(), rounded.max()
    assert len(rounded.unique()) <= 2 and high - low <= 0.2 * value
    if format.stochastic:
        assert abs(rounded.mean() - values[0, 0]) <= 0.01 * (high - low)


@pytest.mark.parametrize("distance", [1, 768, 4096])
def test_draws_are_independent_between_steps_and_between_any_two_elements(distance):
    halfway = torch.full((1, distance + 1), 1 + 2.0**-8)
    kernel = Kernel(rules.convert, (("target", Half(torch.bfloat16)), ("source", FP32)))
    tensors, draws = [halfway.bfloat16(), halfway], []
    plan = Plan([Job(kernel, [0, 1])], tensors)
    for salt in range(4000):
        plan.run(tensors, {"factor": 1, "salt": salt})
        draws.append([1.0 if tensors[0][0, place] > 1 else -1.0 for place in (0, distance)])
    first, second = torch.tensor(draws).t()
    # Four standard deviations.
    for products in first, second, first * second, first[1:] * first[:-1], second[1:] * first[:-1]:
        assert products.mean().abs() < 4 / 4000**0.5


@pytest.mark.parametrize("format", EVERY_FORMAT, ids=repr)
def test_a_nan_stays_whatever_its_bits(format):
    patterns = torch.tensor([0x7FC00000, 0x7FFFFFFF, -1, -(1 << 16), -(1 << 22)], dtype=torch.int32)
    values = patterns.view(torch.float32)[:, None].repeat(1, 100)
    for mixed in values, values.t().contiguous():
        assert round_trip(mixed, format).isnan().all()


@pytest.mark.parametrize(("signed", "lost"), [(True, lambda x: x == 0), (False, lambda x: (x > 0) & (x < 1e-9))])
def test_a_block_keeps_its_range_and_its_neighbours_keep_theirs(signed, lost):
    kept = 2.0**-15 if signed else 2.0**-31
    values = torch.full((2, 100), 1e-20)
    values[0, :3] = torch.tensor([1.0, -kept if signed else kept, 0.0])
    result = round_trip(values, Block(signed))
    assert torch.equal(result[0, :3], values[0, :3])
    assert lost(result[0, 3:BLOCK]).all()
    torch.testing.assert_close(result.flatten()[BLOCK:], values.flatten()[BLOCK:], rtol=0.125, atol=0)


def test_float16_state_saturates_and_a_root_is_never_zero():
    values = torch.tensor([[1e30, 1e-30, 0.0]])
    assert round_trip(-values, HalfState(torch.float16)).tolist() == [[-65504, 0, 0]]
    assert round_trip(values, HalfRoot(torch.float16)).tolist() == [[65504**2, 2.0**-48, 0]]


@given(st.lists(st.floats(width=32), min_size=1, max_size=70), st.sampled_from(EVERY_FORMAT))
def test_any_float_rounds_alike_on_both_back_ends_and_nan_stays(numbers, format):
    values = torch.tensor([numbers])
    values = values.abs() if format in (HalfRoot(torch.float16), Block(signed=False)) else values
    result = round_trip(values, format)
    torch.testing.assert_close(result, round_trip(values, format, "reference"), rtol=0, atol=0, equal_nan=True)
    assert result[values.isnan()].isnan().all()
