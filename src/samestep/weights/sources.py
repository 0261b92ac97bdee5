"""Where weights come from: a safetensors file, a Hugging Face directory or a checkpoint, as tensors read by rows."""

import json
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.checkpoint import store
from samestep.checkpoint.format import Reader
from samestep.checkpoint.frozen import record_in
from samestep.checkpoint.regions import DamagedFileError, Stored, read_header
from samestep.checkpoint.storage import Local, Location, StrPath, location
from samestep.checkpoint.tree import tensor_name
from samestep.optim.core.state import REST
from samestep.reporting import listing

_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Weight(NamedTuple):
    """A tensor that is somewhere else. `read(rows)` gives those rows on the host, and their rest if there is one."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[range], tuple[Tensor, Tensor | None]]
    has_rest: bool = False


def in_files(weight: Stored, rest: Stored | None = None) -> Weight:
    def read(rows: range) -> tuple[Tensor, Tensor | None]:
        return weight.read(rows), rest.read(rows) if rest else None

    return Weight(weight.dtype, weight.shape, read, rest is not None)


class CheckpointModel:
    """One model in a checkpoint: the one of that name, or with `None` the only one."""

    def __init__(self, reader: Reader, name: str | None) -> None:
        self._reader, manifest = reader, reader.manifest
        models = models_in(manifest)
        if name is None and len(models) == 1:
            (name,) = models
        extra = manifest["shared"]["extra"]
        models = {k: v for k, v in extra.items() if isinstance(v, dict) and any(map(tensor_name, v.values()))} | models
        if name is None or name not in models:
            problem = "say which model with --model" if name is None else f"there is no model {name!r}"
            raise ValueError(f"{problem}; the checkpoint holds {listing(models, 20)}")
        self.layout = manifest["shared"].get("exports", {}).get(name.partition("@")[0])
        self._names = {key: stored for key, data in models[name].items() if (stored := tensor_name(data)) is not None}
        self.frozen = [key for key, data in models[name].items() if record_in(data)]
        """The keys of which it has only checksums."""
        self.not_dense = [key for key in models[name] if key not in self._names and key not in self.frozen]
        self._rests = _rests(manifest)

    def verify(self, keys: Iterable[str], *, with_rests: bool = True) -> None:
        names = dict.fromkeys(self._names[key] for key in keys)
        self._reader.verify([*names, *(self._rests[name] for name in names if with_rests and name in self._rests)])

    def weights(self) -> dict[str, Weight]:
        """By key. Tied keys have the same object."""
        stored, rests = self._reader.stored, self._rests
        names = set(self._names.values())
        by_name = {name: in_files(stored(name), stored(rests[name]) if name in rests else None) for name in names}
        return {key: by_name[name] for key, name in self._names.items()}


def models_in(manifest: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's models. One that each worker trained for itself is there as NAME@RANK."""
    models = dict(manifest["shared"]["models"])
    for rank, own in enumerate(manifest["workers"]):
        suffix = f"@{rank}" if manifest["world_size"] > 1 else ""
        models |= {f"{model}{suffix}": state for model, state in own["models"].items()}
    return models


def _rests(manifest: dict[str, Any]) -> dict[str | None, str]:
    """For the name of each 16-bit weight, that of the further bits which an optimizer has kept for it."""
    rests = {}
    for sections in (manifest["shared"], *manifest["workers"]):
        weights = {
            f"{model}/{key}": value for model, state in sections["models"].items() for key, value in state.items()
        }
        for optimizer in sections["optimizers"].values():
            for parameter, state in optimizer["state"].items():
                if parameter in weights and isinstance(state, dict) and (rest := tensor_name(state.get(REST))):
                    rests[tensor_name(weights[parameter])] = rest
    return rests


def locate(given: StrPath) -> Location:
    """The safetensors file, the index or the checkpoint that `weights=given` stands for."""
    path = location(given)
    if not path.exists():
        if not isinstance(path, Local):
            raise FileNotFoundError(f"there is nothing at {path}: check the URL in weights=")
        raise FileNotFoundError(
            f"weights={str(given)!r} does not exist here. If it is a name on the Hugging Face hub, pass the directory "
            f"that huggingface_hub.snapshot_download({str(given)!r}) returns"
        )
    if path.size() is None:
        names = path.names()

        def ending_in(suffixes: str | tuple[str, ...]) -> list[str]:
            return [name for name in names if name.endswith(suffixes)]

        usual = [name for name in _USUAL_NAMES if name in names]
        if not usual and (store.is_checkpoint(path) or store.newest(path) is not None):
            return store.locate(path)
        found = usual[:1] or ending_in(".safetensors.index.json") or ending_in(".safetensors")
        if len(found) > 1:
            raise ValueError(f"{path} has {listing(found)} and no one index: give one file")
        if not (found := found or ending_in(_PICKLES)):
            raise FileNotFoundError(f"{path} has neither safetensors files nor a checkpoint: give one that has")
        path /= found[0]
    if path.name.endswith((*_PICKLES, ".bin.index.json")):
        raise ValueError(
            f"{path} is a pickle, which cannot be read in parts and can run code: load it once and write it as "
            "safetensors, with save_pretrained or safetensors.torch.save_model"
        )
    return path


def open_weights(path: Location, model: str, rank: int, world_size: int) -> dict[str, Weight]:
    """The tensors at a path that `locate` gave. Each worker checks its share of a checkpoint's checksums."""
    if path.size() is None:
        reader = Reader(path)
        models = models_in(reader.manifest)
        if model not in models and len(models) != 1:
            raise ValueError(f"{path} holds {listing(models, 20)}: choose one with prepare_model(name=...)")
        source = CheckpointModel(reader, model if model in models else None)
        weights = source.weights()
        source.verify(list(weights)[rank::world_size])
        return weights
    try:
        stored = _indexed(path) if path.name.endswith(".json") else read_header(path)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error}. Download or copy it again") from None
    return {key: in_files(each) for key, each in stored.items()}


def _indexed(index: Location) -> dict[str, Stored]:
    try:
        names = {key: PurePath(name) for key, name in json.loads(index.read())["weight_map"].items()}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise DamagedFileError.at(index, "it is not JSON with a weight_map from keys to files") from None
    for name in names.values():
        # By name alone: the hub's cache holds links to files elsewhere.
        if name.is_absolute() or ".." in name.parts or not name.parts:
            raise ValueError(f"{index} names {name}, which is outside its directory: put the file next to the index")
    headers = {name: read_header(index.parent / str(name)) for name in dict.fromkeys(names.values())}
    for key, name in names.items():
        if key not in headers[name]:
            raise DamagedFileError.at(index.parent / str(name), f"it lacks {key}, which {index.name} says it has")
    return {key: headers[name][key] for key, name in names.items()}
