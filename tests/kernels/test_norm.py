import pytest
import torch

from samestep.kernels.norm import sum_of_squares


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


def test_the_bits_depend_on_neither_threads_nor_addresses():
    values, results = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)), []
    for threads, offset in (1, 0), (2, 1), (3, 7):
        torch.set_num_threads(threads)
        moved = torch.cat([torch.zeros(offset), values])[offset:]
        results.append(sum_of_squares([moved, moved[:77]]))
    assert results[0] == results[1] == results[2]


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
