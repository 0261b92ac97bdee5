import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samestep.kernels import bands
from samestep.kernels.norm import partial_squares, sum_of_squares, total_squares


def exact(tensors):
    return sum(torch.view_as_real(x.to_dense().to(torch.complex128).resolve_conj()).square().sum() for x in tensors)


@pytest.mark.parametrize("backend", [None, "reference"])
def test_any_layout_and_type_matches_float64(backend):
    x = torch.randn(30, 40, generator=torch.Generator().manual_seed(0))
    uncoalesced = torch.sparse_coo_tensor([[1, 1, 2]], [1.0, 2.0, 3.0], (5,), check_invariants=True)
    tensors = [x, x.t(), x[::2, 1:], x[0].expand(3, 40), x[0, 0], x[:0], x.half(), x.bfloat16(), x.double()]
    tensors += [torch.complex(x, x + 1), torch.complex(x, x).conj(), uncoalesced, x.clone().requires_grad_()]
    for chosen in [*([tensor] for tensor in tensors), tensors, tensors]:
        torch.testing.assert_close(sum_of_squares(chosen, backend), exact(chosen).detach(), rtol=1e-13, atol=0)
    assert sum_of_squares([]) == 0


def spread_out(shape, dtype, lowest, highest):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.empty(shape[0], *[1] * (len(shape) - 1)).uniform_(lowest, highest, generator=generator).exp2()
    return (torch.randn(shape, generator=generator) * sizes).to(dtype)


@pytest.mark.parametrize(("lowest", "highest"), [(-8, -6), (-30, 2), (-140, 100), (-149, -130)])
def test_the_bits_depend_on_no_cut_order_layout_thread_count_or_back_end(lowest, highest):
    shapes = [((400, 769), torch.float32), ((20_001,), torch.float32), ((70, 3, 3), torch.bfloat16)]
    tensors = [spread_out(shape, dtype, lowest, highest) for shape, dtype in shapes]
    tensors += [spread_out((50, 33), torch.float16, -20, min(highest, 0) % -21), tensors[1][:99].double() / 3]
    expected = sum_of_squares(tensors, "reference")
    assert math.isclose(expected, math.fsum(torch.cat([x.flatten().double() for x in tensors]).square()), rel_tol=1e-13)

    generator = torch.Generator().manual_seed(1)
    for workers in (1, 2, 3, 7):
        torch.set_num_threads(min(workers, 3))
        cuts = [torch.randint(len(x) + 1, (workers - 1,), generator=generator).sort().values for x in tensors]
        shares = zip(*(x.tensor_split(cut) for x, cut in zip(tensors, cuts, strict=True)), strict=True)
        partials = [partial_squares(share[::-1], "reference" if n == 2 else None) for n, share in enumerate(shares)]
        added = sum(partials, partial_squares([]))
        assert total_squares(added) == bands._total_in_torch(added) == expected
    by_columns = [*tensors[0].t().split(100), *tensors[1:]]
    assert sum_of_squares(by_columns) == expected


@given(st.lists(st.floats(width=32), max_size=40), st.integers(0, 40))
def test_any_floats_give_one_result_which_is_close_to_the_exact_sum(numbers, cut):
    values = torch.tensor(numbers, dtype=torch.float32)
    added = partial_squares([values[:cut]]) + partial_squares([values[cut:]])
    results = [sum_of_squares([values]), sum_of_squares([values], "reference"), total_squares(added)]
    assert len({repr(result.item()) for result in (*results, bands._total_in_torch(added))}) == 1
    if all(map(math.isfinite, numbers)):
        squares = [Fraction(number) ** 2 for number in numbers]
        assert abs(Fraction(results[0].item()) - sum(squares)) <= max(squares, default=0) * len(numbers) / 2**48
    else:
        assert repr(results[0].item()) == ("nan" if values.isnan().any() else "inf")


def test_float64_is_summed_over_its_range():
    for size in (1e-140, 1e-45, 1e45, 1e150):
        values = torch.tensor([3 * size, 4 * size], dtype=torch.float64)
        assert math.isclose(sum_of_squares([values]), (5 * size) ** 2, rel_tol=1e-13)
    assert sum_of_squares([torch.tensor([1e200], dtype=torch.float64)]) == math.inf


def test_the_largest_digits_do_not_overflow():
    """Just below 2²⁴ a square fills its band."""
    values = torch.full((3 * bands.PIECE,), 2.0**24 - 1)
    assert sum_of_squares([values]) == sum_of_squares([values], "reference") == len(values) * (2**24 - 1) ** 2


def test_a_result_is_not_overwritten_by_the_next():
    first, second = sum_of_squares([torch.ones(4)]), sum_of_squares([torch.full((4,), 2.0)])
    assert (first, second) == (4, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_is_finite_exactly_if_every_element_is(dtype):
    values = torch.full((1000,), torch.finfo(dtype).max, dtype=dtype)
    assert sum_of_squares([values]).isfinite()
    for place, bad in (0, torch.nan), (500, torch.inf), (999, -torch.inf):
        spoilt = values.clone()
        spoilt[place] = bad
        assert not sum_of_squares([values, spoilt]).isfinite()
