"""Compares the copies that workers hold of weights, buffers and optimizer state, and repairs those that differ."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from numbers import Number
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from samestep.nested import dense_parts, tensors_in
from samestep.optim.core.shards import local
from samestep.parallel.flat import broadcast
from samestep.parallel.sharding import Sharding
from samestep.reporting import workers_named
from samestep.tensors import fingerprint, is_dtensor
from samestep.torch_private import is_saved_buffer, uncompiled
from samestep.workers import Workers

_WEIGHT = (
    "Something writes to it outside the optimizer's step, and not alike on all workers: a layer such as "
    "nn.Embedding(max_norm=...), or code under `if engine.is_main`"
)
_BUFFER = "The loop changes it on only some workers, or evaluates their own samples without model.eval()"
_STATE = "The loop changes it on only some workers, or the optimizer draws from a random generator of its own"


class Copy(NamedTuple):
    """This worker's copy of something that all should hold alike."""

    value: Any
    likely_cause: str
    holder: tuple[MutableMapping[Any, Any], Any] | None = None  # where a plain number is kept
    shards: int = 1  # if it is cut into several, only the workers that hold the same one are compared


class Difference(NamedTuple):
    name: str
    odd: list[int]  # the ranks that differ from `source`
    source: int
    has_majority: bool
    can_be_copied: bool

    def describe(self, copies: Mapping[str, Copy]) -> str:
        others = "the others'" if self.has_majority else f"worker {self.source}'s"
        cause = copies[self.name].likely_cause if self.name in copies else "It exists on only some of them"
        return f"{self.name} on {workers_named(self.odd)} differs from {others}. {cause}. If not, suspect the hardware."


def weight_copies(sharding: Sharding) -> dict[str, Copy]:
    pairs, axes = zip(sharding.plan.entries, sharding.parameters, strict=True), sharding.plan.axes
    return {
        entry.name: Copy(local(parameter), _WEIGHT, shards=axes.shard if entry.weight_is_cut else 1)
        for entry, parameter in pairs
        if axes.replicate > 1 or not entry.weight_is_cut
    }


def buffer_copies(models: Mapping[str, nn.Module], exempt: set[nn.Module]) -> dict[str, Copy]:
    """Those that are not saved are caches, which may differ."""
    return {
        f"{path}.{key}": Copy(buffer, _BUFFER)
        for name, model in models.items()
        for path, module in uncompiled(model).named_modules(prefix=name)
        for key, buffer in module.named_buffers(recurse=False)
        if module not in exempt and is_saved_buffer(module, key) and not is_dtensor(buffer)
    }


def state_copies(optimizers: Mapping[str, Optimizer], sharding: Sharding) -> dict[str, Copy]:
    found, plan = {}, sharding.plan
    for name, optimizer in optimizers.items():
        for parameter, values in optimizer.state.items():
            index = sharding.index.get(parameter) if isinstance(parameter, Tensor) else None
            if index is None or not isinstance(values, dict):
                continue
            entry = plan.entries[index]
            if entry.owned is None or (entry.weight_is_cut and plan.axes.replicate > 1):
                for key, copy in _parts_of(values):
                    shards = plan.axes.shard if entry.weight_is_cut else 1
                    found[f"{name}'s {key} of {entry.name}"] = copy._replace(value=local(copy.value), shards=shards)
    return found


def _parts_of(values: dict[Any, Any]) -> Iterator[tuple[str, Copy]]:
    for key, value in values.items():
        if isinstance(value, Tensor | Number):
            yield str(key), Copy(value, _STATE, (values, key))
        else:
            yield from ((f"{key}[{n}]", Copy(tensor, _STATE)) for n, tensor in enumerate(tensors_in(value)))


def compare(workers: Workers, copies: Mapping[str, Copy]) -> list[Difference]:
    """All workers call it together, and get the same answer. Where they agree, it takes one short message."""
    marks = {name: (copy.shards, _mark(copy.value)) for name, copy in copies.items()}
    most = max((shards for shards, _ in marks.values()), default=1)
    whole = sorted((name, mark if shards == 1 else None) for name, (shards, mark) in marks.items())
    own = tuple(zlib.crc32(repr(each).encode()) for each in (whole, sorted(marks.items())))
    summaries = workers.exchange("a comparison of the workers' copies", own)
    if len({whole for whole, _ in summaries}) == 1 and summaries == summaries[:most] * (len(summaries) // most):
        return []
    by_name: dict[str, list[Any]] = defaultdict(lambda: [None] * workers.world_size)
    cuts = {}
    for rank, theirs in enumerate(workers.exchange("a comparison of the workers' copies", marks)):
        for name, (cuts[name], mark) in theirs.items():
            by_name[name][rank] = mark
    return [
        difference
        for name, everyone in by_name.items()
        for position in range(cuts[name])
        if (difference := _difference(name, dict(list(enumerate(everyone))[position :: cuts[name]]))) is not None
    ]


def _difference(name: str, marks: dict[int, Any]) -> Difference | None:
    """Among the marks, by rank, of the workers that should hold the same."""
    ((commonest, votes),) = Counter(marks.values()).most_common(1)
    if votes == len(marks):
        return None
    has_majority = 2 * votes > len(marks)
    source = next(rank for rank, mark in marks.items() if mark == commonest or not has_majority)
    odd = [rank for rank, mark in marks.items() if mark != marks[source]]
    alike = None not in marks.values() and len({form for form, _ in marks.values()}) == 1
    return Difference(name, odd, source, has_majority, alike)


def repair(workers: Workers, copy: Copy, source: int) -> None:
    """Gives the value that `source` has to all workers that should hold the same. All call it together."""
    is_holder = workers.rank % copy.shards == source % copy.shards
    if isinstance(copy.value, Tensor):
        shape = workers.broadcast("a repair of the workers' copies", tuple(copy.value.shape), source)
        broadcast(workers, [copy.value.data if is_holder else copy.value.new_empty(shape)], source)
    elif copy.holder is not None:
        values, key = copy.holder
        value = workers.broadcast("a repair of the workers' copies", copy.value, source)
        if is_holder:
            values[key] = value


def _mark(value: Any) -> tuple[str, int | str]:
    """A value's form, and a checksum of its content."""
    if not isinstance(value, Tensor):
        return "a number", repr(value)
    return str([(part.dtype, tuple(part.shape)) for part in dense_parts(value)]), fingerprint(value)
