"""`weights=` and `init=`: decides where each tensor's values come from, and then reads this worker's rows of them."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.layout import local_rows, plain_key
from samestep.checkpoint.meter import Meter
from samestep.checkpoint.regions import bands, cut
from samestep.checkpoint.run import chosen_by_main, together
from samestep.checkpoint.storage import StrPath
from samestep.data.seeds import Generators
from samestep.dividing import worker_range
from samestep.reporting import listing, warn
from samestep.tensors import is_dtensor, row_count
from samestep.torch_private import is_saved_buffer, local_shard
from samestep.weights import bits, sources
from samestep.weights.empty import Place, blank_like, is_emptying, places_of, put
from samestep.weights.initial import Init, initial_rows
from samestep.weights.naming import Naming, original_of
from samestep.weights.sources import Weight
from samestep.workers import Workers

_CALL = "engine.prepare_model"


class Filling:
    """For one model, on all workers together. `from_weights` and `from_init` plan, and only `fill` changes it."""

    def __init__(self, model: nn.Module, name: str, workers: Workers) -> None:
        if is_emptying():
            raise RuntimeError("prepare_model cannot fill a model inside `with engine.empty_weights()`: unindent it")
        self._model, self._name, self._workers = model, name, workers
        self._keys: dict[Tensor, dict[str, Place]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            buffers = (pair for pair in module.named_buffers(recurse=False) if is_saved_buffer(module, pair[0]))
            for key, tensor in (*module.named_parameters(recurse=False, remove_duplicate=False), *buffers):
                self._keys.setdefault(tensor, {})[plain_key(model, f"{path}.{key}".lstrip("."))] = module, key
        self._planned: dict[Tensor, Weight] = {}
        self._to_untie: list[tuple[Tensor, str, Weight]] = []
        self._warnings: list[str] = []
        self._source = ""
        self.rests: dict[Tensor, Tensor | None] = {}
        """For each parameter that `fill` has written: the bits that it had no room for, if they were wanted."""

    def from_weights(self, given: StrPath) -> None:
        workers = self._workers
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"weights must be the path of a file or a directory, not a {type(given).__name__}")
        path = together(workers, _CALL, lambda: sources.locate(given))
        if len(set(workers.exchange(_CALL, path.name if path.size() is None else None))) > 1:
            # A run that is going on has just saved another checkpoint.
            path = chosen_by_main(workers, _CALL, lambda: path, None)
        self._source = str(path)
        doubtful = together(
            workers,
            _CALL,
            lambda: self._match(sources.open_weights(path, self._name, workers.rank, workers.world_size)),
        )
        differing = set().union(*workers.exchange(_CALL, {key for _, key, _, differs in doubtful if differs}))
        for tensor, key, weight, _ in (each for each in doubtful if each[1] in differing):
            (first, first_place), *_ = self._keys[tensor].items()
            problem = f"{first} and {key} are tied in the model, and differ in {path}"
            if self._keys[tensor][key] == first_place or not isinstance(tensor, nn.Parameter):
                raise ValueError(f"{problem}: build the model with a module for each")
            self._warnings.append(f"{problem}, so they have been untied")
            self._to_untie.append((tensor, key, weight))

    def from_init(self, init: Init | bool, generators: Generators, rows_to_hold: Callable[[Tensor], range]) -> None:
        wanted = {each: rows_to_hold(each) for each in self._unfilled()}
        meter = self._meter("initialising", sum(each.nbytes for each in wanted))
        if self._warnings and wanted:
            self._warnings.append(f"init has filled {self._listed(wanted)}")
        made = together(
            self._workers, _CALL, lambda: initial_rows(self._model, self._name, wanted, init, generators, meter)
        )
        if unset := [parameter for parameter in wanted if parameter not in made]:
            raise ValueError(
                f"init has left {self._listed(unset)} wholly or partly unset: pass init= a function of a module that "
                "sets these too, or give their module a reset_parameters method"
            )
        for parameter, values in made.items():
            self._planned[parameter] = Weight(values.dtype, values.shape, partial(_held, values, wanted[parameter]))

    def check_complete(self) -> None:
        """Refuses a model that would be left with a meta tensor."""
        if buffers := [key for key, each in self._model.named_buffers() if each.is_meta and each not in self._planned]:
            raise ValueError(
                f"{listing(buffers)} has no values yet, and is a buffer: build the model under engine.empty_weights(), "
                "which keeps buffers real, rather than on the meta device"
            )
        if (unfilled := self._unfilled()) and not self._source:
            raise ValueError(f"{self._listed(unfilled)} has no values yet: give prepare_model weights= or init=")
        if unfilled:
            raise ValueError(
                f"{self._source} has no values for {self._listed(unfilled)}: if they are new, as a head or an adapter "
                f"is, pass init=True{''.join(f'. Also, {each}' for each in self._warnings)}"
            )

    def untie(self) -> None:
        """Separates tied parameters for which the source has different values. It comes before any sharding."""
        for tensor, key, weight in self._to_untie:
            place, own = self._keys[tensor].pop(key), blank_like(tensor, tensor.device)
            put(own, [place])
            self._keys[own], self._planned[own] = {key: place}, weight

    def fill(self, device: torch.device, weight_device: torch.device, keeps_rests: bool) -> None:
        """Gives each tensor, which may have been replaced by its shard by now, memory and values."""
        places = places_of(self._model)
        now = {tensor: getattr(*next(iter(self._keys[tensor].values()))) for tensor in self._planned}
        meter = self._meter("loading", sum(_local(each).nbytes for each in now.values()))

        def read_all() -> None:
            for original, tensor in now.items():
                is_parameter = tensor in places
                if tensor.is_meta and is_parameter:
                    put(tensor := blank_like(tensor, weight_device), places[now[original]])
                elif tensor.is_meta:
                    put(tensor := torch.empty_like(tensor, device=device), list(self._keys[original].values()))
                rest = _write(tensor, self._planned.pop(original), keeps_rests and tensor.requires_grad, meter)
                if is_parameter:
                    self.rests[tensor] = rest

        if now:
            together(self._workers, _CALL, read_all)
        if self._warnings and self._workers.is_main:
            warn("; ".join(self._warnings))

    def _match(self, weights: dict[str, Weight]) -> list[tuple[Tensor, str, Weight, bool]]:
        """Plans what the source has. Returns the further keys of ties, and whether this worker's share differs."""
        owners = {key: tensor for tensor, keys in self._keys.items() for key in keys}
        naming = Naming(self._model, owners, weights)
        found = {key: naming.find(key) for key in owners}
        doubtful = []
        for tensor, keys in self._keys.items():
            # peft's copy of a tied head may be in the file only under the key of the embedding.
            originals = (key for each in keys for key in self._keys[owners.get(original_of(each), tensor)])
            present = {key: naming.weights[name] for key in keys if (name := found[key])}
            present = present or {key: naming.weights[name] for key in originals if (name := found[key])}
            for key, weight in present.items():
                self._check_fit(key, tensor, weight)
                if (first := self._planned.setdefault(tensor, weight)) is not weight and key in keys:
                    doubtful.append((tensor, key, weight, self._differ(first, weight)))
        if not self._planned:
            raise ValueError(
                f"{self._source} has none of this model's keys. It has {listing(weights, 3)}, and the model "
                f"{listing(owners, 3)}: build the model that the weights belong to"
            )
        if unexpected := naming.unexpected(set(found.values())):
            self._warnings.append(f"the model has no use for {listing(unexpected)} in {self._source}")
        # A base's files have no adapter, and an adapter's no base.
        kinds = {naming.is_adapter(key) for key, name in found.items() if name and original_of(key) == key}
        absent = (next(iter(keys)) for each, keys in self._keys.items() if not (each.is_meta or each in self._planned))
        if kept := [key for key in absent if naming.is_adapter(key) in kinds]:
            self._warnings.append(f"{self._source} lacks {listing(kept)}, which the model keeps as it was built")
        return doubtful

    def _check_fit(self, key: str, tensor: Tensor, weight: Weight) -> None:
        if tuple(tensor.shape) != weight.shape:
            raise ValueError(
                f"{key} has shape {list(tensor.shape)} in the model and {list(weight.shape)} in {self._source}: build "
                "the model from the config that belongs to these weights"
            )
        are_plain_floats = all(each.is_floating_point and each.itemsize > 1 for each in (tensor.dtype, weight.dtype))
        if isinstance(tensor, nn.Parameter) and tensor.dtype != weight.dtype and not are_plain_floats:
            raise ValueError(
                f"{key} is {tensor.dtype} in the model and {weight.dtype} in {self._source}, and weights= does not "
                "convert to or from a quantized type: load this model with its own library"
            )

    def _differ(self, first: Weight, second: Weight) -> bool:
        share = worker_range(row_count(first.shape), self._workers.rank, self._workers.world_size)
        row_bytes = torch.Size(first.shape[1:]).numel() * first.dtype.itemsize
        return not all(torch.equal(first.read(rows)[0], second.read(rows)[0]) for rows in cut(share, row_bytes))

    def _unfilled(self) -> list[Tensor]:
        return [tensor for tensor in self._model.parameters() if tensor.is_meta and tensor not in self._planned]

    def _listed(self, tensors: Any) -> str:
        return listing(next(iter(self._keys[tensor])) for tensor in tensors)

    def _meter(self, doing: str, total: int) -> Meter:
        return Meter(f"{doing} {self._name!r}, on worker 0", total, shown=self._workers.is_main)


def _local(tensor: Tensor) -> Tensor:
    return local_shard(tensor) if is_dtensor(tensor) else tensor


def _held(values: Tensor, held: range, rows: range) -> tuple[Tensor, None]:
    if not values.ndim:
        return values, None
    if rows.start < held.start or rows.stop > held.stop:
        raise ValueError("init= cannot fill parameters that strategy_kwargs keep whole or shard otherwise: drop those")
    return values[rows.start - held.start : rows.stop - held.start], None


@torch.no_grad()
def _write(tensor: Tensor, weight: Weight, wants_rest: bool, meter: Meter) -> Tensor | None:
    """Writes this worker's rows, a few at a time. Returns their rest, if it is wanted and there is any."""
    local, rest = _local(tensor), None
    held = (local_rows(tensor) if is_dtensor(tensor) else None) or range(row_count(local.shape))
    if wants_rest and local.dtype == torch.bfloat16 and (weight.dtype != local.dtype or weight.has_rest):
        rest = torch.empty(local.shape, dtype=torch.int16, device="cpu")
    for band, rows in bands(local, held):
        values, their_rest = weight.read(rows)
        band.copy_(bits.converted(values, their_rest, band.dtype))
        if rest is not None:
            own = rest[rows.start - held.start : rows.stop - held.start] if rest.ndim else rest
            own.copy_(bits.rest_of(bits.widened(values, their_rest), band))
        meter.add(band.nbytes)
    return rest
