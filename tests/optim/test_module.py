import copy
from collections import namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.optim import OptimizerModule

Pair = namedtuple("Pair", "left right")


class Module(OptimizerModule):
    def __init__(self, **attributes):
        vars(self).update(attributes)


keys = st.one_of(st.integers(0, 3), st.sampled_from(["a", "0", "a.b", None, (1, "a"), 2.5]))
leaves = st.tuples(st.sampled_from(["tensor", "tensor", "number"]), st.lists(st.integers(0, 3), max_size=2))


def containers(inner):
    return st.one_of(
        st.tuples(st.sampled_from(["list", "tuple", "module", "set", "frozenset"]), st.lists(inner, max_size=3)),
        st.tuples(st.just("pair"), st.lists(inner, min_size=2, max_size=2)),
        st.tuples(st.just("dict"), st.dictionaries(keys, inner, max_size=3)),
    )


nestings = st.recursive(leaves, containers, max_leaves=10)


def build(plan, version, tensors):
    """The nesting that a plan describes, with values that depend on `version`. Its tensors are added to `tensors`."""
    kind, parts = plan
    if kind == "tensor":
        tensors.append(torch.full(parts, 100.0 * version + len(tensors)))
        return tensors[-1]
    if kind == "number":
        return version
    if kind == "dict":
        return {key: build(part, version, tensors) for key, part in parts.items()}
    items = [build(part, version, tensors) for part in parts]
    if kind in ("list", "tuple", "pair"):
        return {"list": list, "tuple": tuple, "pair": Pair._make}[kind](items)
    module = Module(**{f"part{place}": item for place, item in enumerate(items)})
    return module if kind == "module" else {"set": set, "frozenset": frozenset}[kind]([module, version, "label"])


def described(value, tensor):
    """Something that `==` can compare, with `tensor` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return tensor(value)
    if isinstance(value, Module | dict):
        items = value if isinstance(value, dict) else vars(value)
        return type(value), {key: described(item, tensor) for key, item in items.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [described(item, tensor) for item in value]
        return type(value), items if isinstance(value, list | tuple) else sorted(map(repr, items))
    return value


def contents(value):
    return described(value, lambda tensor: (tensor.shape, tensor.tolist()))


def places(state):
    """Each (dict, key) at which a state has a tensor."""
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            yield state, key
        elif isinstance(value, dict):
            yield from places(value)


@settings(max_examples=60)
@given(nestings, st.booleans())
def test_a_state_loads_in_place_into_the_same_nesting(plan, non_tensors):
    saved, own = [], []
    source, target = Module(root=build(plan, 1, saved)), Module(root=build(plan, 2, own))
    before = described(target, id)
    state = source.state_dict(store_non_tensors=non_tensors)
    assert sorted(holder[key].data_ptr() for holder, key in places(state)) == sorted(map(torch.Tensor.data_ptr, saved))

    target.load_state_dict(copy.deepcopy(state), store_non_tensors=non_tensors)
    assert all(map(torch.equal, own, saved))
    if non_tensors:
        assert contents(target) == contents(source)
    else:
        assert described(target, id) == before


@settings(max_examples=60)
@given(nestings, st.booleans(), st.randoms(use_true_random=False))
def test_a_missing_key_or_a_wrong_shape_anywhere_changes_nothing(plan, missing, random):
    source = Module(first=torch.ones(1), root=build(plan, 1, []), last=torch.ones(1))
    target = Module(first=torch.zeros(1), root=build(plan, 2, []), last=torch.zeros(1))
    before, state = contents(target), source.state_dict(store_non_tensors=True)
    holder, key = random.choice(list(places(state)))
    holder.pop(key) if missing else holder.update({key: torch.zeros(7)})
    with pytest.raises(KeyError if missing else ValueError):
        target.load_state_dict(state, store_non_tensors=True)
    assert contents(target) == before


def test_errors_name_the_path():
    module = Module(inner=Module(table={(1, 2): [torch.zeros(3)]}), count=1)
    path = r"Module\.inner\.table\[\(1, 2\)\]\[0\]"
    with pytest.raises(KeyError, match=path):
        module.load_state_dict({"inner": {"table": {(1, 2): {}}}})
    with pytest.raises(ValueError, match=path + r" has shape \(3,\), but \(1,\)"):
        module.load_state_dict({"inner": {"table": {(1, 2): {0: torch.ones(1)}}}})
    with pytest.raises(ValueError, match=path + " is a tensor, but a float"):
        module.load_state_dict({"inner": {"table": {(1, 2): {0: 1.0}}}})
    with pytest.raises(KeyError, match=r"Module\.count .* store_non_tensors=True"):
        module.load_state_dict(module.state_dict(), store_non_tensors=True)


def test_a_set_of_several_tensors_and_a_cycle_are_refused():
    module = Module(bag={torch.zeros(1), (Module(), 1)})
    for call in (module.state_dict, lambda: module.load_state_dict({"bag": {}})):
        with pytest.raises(ValueError, match=r"Module\.bag is a set of 2 .* use a list"):
            call()
    module = Module(children=[])
    module.children.append(module)
    with pytest.raises(ValueError, match=r"children\[0\] contains itself"):
        module.state_dict()


def test_destination_keep_vars_and_copies_of_non_tensors():
    weight = torch.ones(2, requires_grad=True)
    module, destination = Module(weight=weight, history=[1]), {"other": 1}
    assert module.state_dict(destination) is destination
    assert list(destination) == ["other", "weight"]
    assert not destination["weight"].requires_grad
    assert module.state_dict(keep_vars=True)["weight"] is weight

    state = module.state_dict(store_non_tensors=True)
    module.history.append(2)
    module.load_state_dict(state | {"weight": torch.zeros(2)}, store_non_tensors=True)
    assert (module.history, weight.tolist()) == ([1], [0, 0])
