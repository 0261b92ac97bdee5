"""Writes an export, a tensor at a time. It appears whole, or what was there stays."""

import json
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.checkpoint import regions
from samestep.checkpoint.meter import Meter
from samestep.checkpoint.run import on_main, together
from samestep.checkpoint.storage import PARTIAL_PREFIX, Local, Location, new_token, sync
from samestep.checkpoint.store import remove_partials
from samestep.tensors import row_count
from samestep.weights import bits
from samestep.weights.layout import Layout
from samestep.weights.sources import Weight
from samestep.workers import Workers

_CALL = "engine.export"
_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


class Output(NamedTuple):
    """A tensor to be written. All workers call `fetch`, which gives the main one its rows, in consecutive parts."""

    like: Tensor
    """On the meta device."""
    fetch: Callable[[], list[Tensor]]


def like_of(shape: tuple[int, ...], own: torch.dtype, wanted: torch.dtype | None) -> Tensor:
    return torch.empty(shape, dtype=wanted if wanted and own.is_floating_point else own, device="meta")


def in_type(key: str, weight: Weight, rows: range, dtype: torch.dtype) -> Tensor:
    """Some rows of a weight in the export's type, with their master bits if that is another."""
    result = torch.empty((len(rows), *weight.shape[1:]) if weight.shape else (), dtype=dtype, device="cpu")
    for band, part in regions.bands(result, rows):
        values, rest = weight.read(part)
        band.copy_(bits.converted(values, rest, dtype))
        if dtype != values.dtype and (band.float().isinf() & values.float().isfinite()).any():
            raise ValueError(f"{key} has values beyond the range of {dtype}: choose a wider dtype")
    return result


def output_of(key: str, weight: Weight, dtype: torch.dtype | None) -> Output:
    """For a weight that one worker reads by itself."""
    like = like_of(weight.shape, weight.dtype, dtype)
    return Output(like, lambda: [in_type(key, weight, range(row_count(weight.shape)), like.dtype)])


def size_in_bytes(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([A-Z]*)", str(size).upper())
    if match is None or match[2] not in _UNITS or float(match[1]) * _UNITS[match[2]] < 1:
        raise ValueError(f"max_shard_size={size!r} must be a positive number of bytes, or a size such as '500MB'")
    return int(float(match[1]) * _UNITS[match[2]])


def write_file(workers: Workers, file: Path, outputs: Mapping[str, Output], meter: Meter) -> None:
    """Writes one safetensors file on the main worker. All call this together, and all hear of an error."""
    likes = regions.in_file_order({key: each.like for key, each in outputs.items()})
    on_main(workers, _CALL, lambda: file.write_bytes(regions.header_for(likes, {"format": "pt"})))

    def append(parts: list[Tensor]) -> None:
        if workers.is_main:
            with file.open("ab") as stream:
                stream.writelines(regions.bytes_of(part) for part in parts if part.numel())

    for key, like in likes.items():
        parts = outputs[key].fetch()
        together(workers, _CALL, lambda: append(parts))  # noqa: B023
        parts.clear()
        meter.add(like.nbytes)
    on_main(workers, _CALL, lambda: sync(file))


def write_directory(
    workers: Workers, directory: Location, outputs: Mapping[str, Output], layout: Layout, max_shard_size: int
) -> None:
    """Writes what `from_pretrained` loads, and leaves other files there alone. All workers call this together."""
    if isinstance(directory, Local):
        _write_locally(workers, directory.path, outputs, layout, max_shard_size)
        return
    # An upload that fails starts again, and the workers send each tensor only once.
    with tempfile.TemporaryDirectory(prefix="samestep-export-") as scratch:
        _write_locally(workers, Path(scratch), outputs, layout, max_shard_size)
        on_main(workers, _CALL, lambda: _replace_remote(Path(scratch), directory, layout.stem))


def upload(file: Path, target: Location) -> None:
    with file.open("rb") as stream:
        target.write([memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))])


def _weight_files(stem: str) -> re.Pattern[str]:
    return re.compile(rf"{stem}(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def _replace_remote(finished: Path, directory: Location, stem: str) -> None:
    """The old weights go first and the index comes last, so that no mixture of two exports ever loads."""
    weights = _weight_files(stem)
    for name in filter(weights.fullmatch, directory.names()):
        (directory / name).delete()
    for name in sorted(os.listdir(finished), key=lambda name: (bool(weights.fullmatch(name)), name.endswith(".json"))):
        upload(finished / name, directory / name)


def _write_locally(
    workers: Workers, directory: Path, outputs: Mapping[str, Output], layout: Layout, max_shard_size: int
) -> None:
    total = sum(each.like.nbytes for each in outputs.values())
    shards = _shards(outputs, max_shard_size if layout.stem == "model" else total)  # peft reads only one file.
    names = [f"{layout.stem}-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else [f"{layout.stem}.safetensors"], shards, strict=True))
    floats = [each.like for each in outputs.values() if each.like.is_floating_point()]
    texts = dict(layout.texts_for(max(floats, key=Tensor.numel).dtype if floats else None))
    if len(files) > 1:
        weight_map = {key: name for name, shard in files.items() for key in shard}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        texts[f"{layout.stem}.safetensors.index.json"] = json.dumps(index, indent=2) + "\n"

    def begin() -> Path:
        if directory.exists() and not directory.is_dir():
            raise FileExistsError(f"{directory} is a file, and an export is a directory: choose another path")
        # An existing directory may be a mount point, and files cannot be renamed into one.
        parent = directory if directory.exists() else directory.parent
        parent.mkdir(parents=True, exist_ok=True)
        remove_partials(Local(parent), re.escape(f"export-{directory.name}"))
        (partial := parent / f"{PARTIAL_PREFIX}export-{directory.name}-{new_token()}").mkdir()
        return partial

    def finish() -> None:
        for name, text in texts.items():
            (partial / name).write_text(text, encoding="utf-8")
            sync(partial / name)
        _publish(partial, directory, layout.stem)

    partial = on_main(workers, _CALL, begin)
    try:
        meter = Meter(f"exporting to {directory}", total, shown=workers.is_main)
        for name, shard in files.items():
            write_file(workers, partial / name, shard, meter)
        on_main(workers, _CALL, finish)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{error.strerror} while exporting to {directory}, which is as it was") from error
    finally:
        if workers.is_main:
            shutil.rmtree(partial, ignore_errors=True)


def _shards(outputs: Mapping[str, Output], limit: int) -> list[dict[str, Output]]:
    """A tensor that is over the limit has a file to itself."""
    shards: list[dict[str, Output]] = [{}]
    used = 0
    for key, output in outputs.items():
        if shards[-1] and used + output.like.nbytes > limit:
            shards.append({})
            used = 0
        shards[-1][key] = output
        used += output.like.nbytes
    return shards


def _publish(partial: Path, directory: Path, stem: str) -> None:
    if not directory.exists():
        partial.rename(directory)
        sync(directory.parent)
        return
    # All old files leave before a new one comes, so even a kill among these renames leaves no mixture that loads.
    weights = _weight_files(stem)
    new = sorted(os.listdir(partial), key=lambda name: weights.fullmatch(name) is not None)
    old = [name for name in os.listdir(directory) if name in new or weights.fullmatch(name)]
    if folders := [name for name in old if (directory / name).is_dir()]:
        raise IsADirectoryError(f"{directory / folders[0]} is a directory: move it away, or export elsewhere")
    old.sort(key=lambda name: weights.fullmatch(name) is None)
    moves = [(directory / name, partial / f"old-{name}") for name in old]
    moves += [(partial / name, directory / name) for name in new]
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise
    sync(directory)
