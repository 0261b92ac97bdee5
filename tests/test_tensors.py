"""Checksums of tensors, and the search for shared memory."""

import pytest
import torch

from samestep.tensors import fingerprint, overlapping


@pytest.mark.parametrize("length", [1, 1000, 50_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fingerprint_sees_any_flipped_bit_and_a_changed_sign_but_not_the_address(length, dtype):
    tensor = torch.randn(length + 1, generator=torch.Generator().manual_seed(0)).to(dtype)[1:]
    known = fingerprint(tensor)
    assert fingerprint(tensor.clone()) == known != fingerprint(-tensor)
    for byte in (0, tensor.nbytes // 2, tensor.nbytes - 1):
        for bit in range(8):
            flipped = tensor.clone()
            flipped.view(torch.uint8)[byte] ^= 1 << bit
            assert fingerprint(flipped) != known


def test_only_tensors_with_common_memory_overlap():
    flat, other = torch.zeros(12), torch.zeros(3, 4)
    first, second, across, transposed = flat[:4], flat[4:8], flat[7:], other.T
    assert overlapping([first, second, across, other, transposed, torch.zeros(0)]) == {
        second,
        across,
        other,
        transposed,
    }
