from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from samestep.data.transfer import to_device
from samestep.nested import dense_parts, tensors_in

META = torch.device("meta")
Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    made: str = field(default="here", init=False)


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


def test_containers_keep_their_types_and_the_original_is_untouched():
    x = torch.ones(1)
    batch = [{"x": x}, OrderedDict(x=x), defaultdict(list, x=x), MappingProxyType({"x": x}), Pair(x, "y"), (x, None)]
    batch += [Record(x), Graph(x), "text", 3]
    moved = to_device(batch, META)
    assert [type(item) for item in moved] == [type(item) for item in batch]
    assert [tensor.device for tensor in tensors_in(moved)] == [META] * 8
    assert [tensor is x for tensor in tensors_in(batch)] == [True]
    assert (moved[2].default_factory, moved[4].y, moved[6].made, moved[8:]) == (list, "y", "here", ["text", 3])


def test_an_objects_own_to_method_comes_before_its_being_a_tuple():
    moved = to_device(pack_sequence([torch.ones(2)]), META)
    assert (type(moved), moved.data.device, moved.batch_sizes.device.type) == (PackedSequence, META, "cpu")


@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_memory_of_sparse_and_nested_tensors_is_found():
    dense = torch.eye(2)
    jagged = torch.nested.nested_tensor(list(dense), layout=torch.jagged)
    parts = [
        dense_parts(each) for each in (dense, dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), jagged)
    ]
    assert [len(each) for each in parts] == [1, 2, 3, 3, 2]
    assert {part.layout for each in parts for part in each} == {torch.strided}


def test_tensors_are_found_inside_objects_that_refer_to_each_other():
    batch = SimpleNamespace(parts=[{"x": torch.ones(1)}], library=torch)
    batch.parent = SimpleNamespace(child=batch, y=torch.ones(2))
    assert sorted(len(tensor) for tensor in tensors_in(batch)) == [1, 2]
