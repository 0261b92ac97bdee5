"""The compiled reading of addresses and layouts, and its stand-in in Python."""

import sys

import pytest
import torch

from samestep.kernels import survey


class Subclass(torch.Tensor):
    pass


@pytest.fixture(params=["compiled", "python"])
def read(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(survey, "_compiled", lambda: None)
    elif sys.platform == "linux":
        assert survey._compiled() is not None
    return survey.survey


def test_addresses_are_torchs_and_do_not_count_as_layout(read):
    def tensors():
        return [torch.ones(9)[3:], torch.nn.Parameter(torch.ones(())), torch.ones(0), torch.ones([2] * 7).half()] * 5

    first, second = tensors(), tensors()
    assert read(first).addresses.tolist() == [tensor.data_ptr() for tensor in first]
    assert read(first).layouts.tolist() == read(second).layouts.tolist()


def test_every_change_of_layout_is_seen(read):
    x = torch.ones(4, 4)
    variants = [x, x.t(), x[:3], x[:, :3], x.view(16), x[None], x.view(torch.int32), x.to("meta"), x[:1].expand(4, 4)]
    freed = torch.ones(5, 4)[1:]
    freed.untyped_storage().resize_(0)
    variants += [freed, x.to_sparse(), x.as_subclass(Subclass)]
    lists = [*([x, variant] for variant in variants), [x.t(), x], [x], [x, x, x], [None, x]]
    assert len({read(tensors).layouts.tobytes() for tensors in lists}) == len(lists)
