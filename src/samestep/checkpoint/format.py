"""The files of one checkpoint: a JSON manifest, and one safetensors file of slices for each worker."""

import errno
import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint import regions
from samestep.checkpoint.meter import Meter
from samestep.checkpoint.regions import DamagedFileError, Region, Stored
from samestep.checkpoint.tree import DTYPES, MAX_DEPTH
from samestep.tensors import row_count

FORMAT = "samestep-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
MANIFEST_BYTES = 2**28
MANIFEST_DEPTH = 4 * MAX_DEPTH + 16  # A level of a value takes up to four of JSON, below the manifest's own.
DATA_FILE = re.compile(r"worker-\d+-[0-9a-f]{8}\.safetensors")
# How CIFS and FUSE mounts say that they have no such operation. A failing or full disk says something else.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EBADF, errno.EISDIR)


def checksum(tensor: Tensor) -> int:
    """CRC-32 of the bytes of a contiguous CPU tensor."""
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def sync(path: Path) -> None:
    """Make a file's bytes, or a directory's names, survive a power cut, where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def write_tensors(file: Path, tensors: dict[str, Tensor]) -> None:
    """Write and sync a safetensors file of contiguous CPU tensors."""
    tensors = regions.in_file_order(tensors)
    with file.open("wb") as stream:
        stream.write(regions.header_for(tensors))
        stream.writelines(regions.bytes_of(tensor) for tensor in tensors.values() if tensor.numel())
    sync(file)


def write_slices(file: Path, slices: dict[str, Tensor]) -> dict[str, int]:
    """Write one worker's slices and return the checksum of each."""
    # safetensors has no type for most complex numbers.
    write_tensors(file, {name: torch.view_as_real(t) if t.is_complex() else t for name, t in slices.items()})
    return {name: checksum(tensor) for name, tensor in slices.items()}


def check_coverage(tensors: dict[str, Any]) -> None:
    """Raise unless the slices of each tensor hold each of its rows exactly once."""
    for name, entry in tensors.items():
        ends = [0, *(piece["offset"] + piece["rows"] for piece in entry["slices"])]
        rows = 0 if 0 in entry["shape"] else row_count(entry["shape"])
        if [piece["offset"] for piece in entry["slices"]] != ends[:-1] or ends[-1] != rows:
            raise ValueError(f"the slices of {name} do not make up its {rows} rows")


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, separators=(",", ":")).encode())


def write_manifest(directory: Path, contents: dict[str, Any]) -> None:
    """Write and sync the manifest that describes the files in `directory`."""
    manifest = {"format": FORMAT, "version": VERSION, **contents}
    manifest["crc32"] = _manifest_checksum(manifest)
    text = json.dumps(manifest, allow_nan=False)
    if len(text) > MANIFEST_BYTES:
        raise ValueError(
            f"its manifest would take {len(text):,} bytes, over the limit of {MANIFEST_BYTES:,}: "
            "keep long lists in extra as tensors or NumPy arrays"
        )
    (directory / MANIFEST).write_text(text, encoding="ascii")
    sync(directory / MANIFEST)


def _parse(file: Path) -> Any:
    """No save goes past the limits, so a file that does is damaged."""
    too_deep = DamagedFileError.at(file, f"it nests over the limit of {MANIFEST_DEPTH} levels")
    if not file.is_file():
        raise DamagedFileError.at(file, "it is missing")
    if (size := file.stat().st_size) > MANIFEST_BYTES:
        raise DamagedFileError.at(file, f"it has {size:,} bytes, over the limit of {MANIFEST_BYTES:,}")
    try:
        parsed = json.loads(file.read_bytes())
    except ValueError:
        raise DamagedFileError.at(file, "it is not valid JSON") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [[parsed]]
    for _ in range(MANIFEST_DEPTH + 1):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return parsed


def read_manifest(directory: Path) -> dict[str, Any]:
    """The manifest in `directory`, checked against its own checksum."""
    file = directory / MANIFEST
    manifest = _parse(file)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT or type(manifest.get("version")) is not int:
        raise DamagedFileError.at(file, "it is not the manifest of a samestep checkpoint")
    if manifest["version"] > VERSION:
        raise ValueError(
            f"{file} has format version {manifest['version']}, and this samestep reads versions up to {VERSION}: "
            "upgrade samestep to load it"
        )
    if manifest.get("crc32") != _manifest_checksum(manifest):
        raise DamagedFileError.at(file, "its checksum does not match")
    try:
        check_coverage(manifest["tensors"])
        if not all(DATA_FILE.fullmatch(name) for name in manifest["files"]):
            raise ValueError("it names a file that is not a worker's")
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFileError.at(file, f"{error!r}") from None
    return manifest


class Reader:
    """One checkpoint, opened for reading. Only the rows that are asked for are read."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = read_manifest(directory)
        self.tensors: dict[str, Any] = self.manifest["tensors"]
        self.meter = Meter(f"reading {directory}", shown=False)
        self._headers = {name: self._header(directory / name, size) for name, size in self.manifest["files"].items()}

    @staticmethod
    def _header(file: Path, size: int) -> dict[str, Stored]:
        if (found := regions.file_size(file)) != size:
            raise DamagedFileError.at(file, f"it has {found} bytes instead of {size}")
        return regions.read_header(file)

    def stored(self, name: str) -> Stored:
        """Where a tensor's rows are. It raises unless each slice is in its file, with the right type and shape."""
        entry = self.tensors[name]
        dtype, shape, found = DTYPES[entry["dtype"]], tuple(entry["shape"]), []
        for piece in entry["slices"]:
            file, in_file = self.directory / piece["file"], self._headers.get(piece["file"], {}).get(name)
            if in_file is None:
                raise DamagedFileError.at(file, f"it lacks {name}")
            sliced = (piece["rows"], *shape[1:]) if shape else ()
            if (in_file.dtype, in_file.shape) != (dtype.to_real(), (*sliced, 2) if dtype.is_complex else sliced):
                raise DamagedFileError.at(file, f"{name} has the wrong type or shape")
            rows = range(piece["offset"], piece["offset"] + piece["rows"])
            found.append(Region(file, in_file.regions[0].start, rows))
        return Stored(dtype, shape, found)

    def check_headers(self) -> None:
        """Raise unless each slice is in its file. This reads none of their bytes."""
        for name in self.tensors:
            self.stored(name)

    def verify(self, names: Iterable[str]) -> None:
        """Raise unless every slice of these tensors matches its checksum."""
        for name in names:
            stored = self.stored(name)
            for region, piece in zip(stored.regions, self.tensors[name]["slices"], strict=True):
                crc32 = 0
                for rows in regions.cut(region.rows, stored.row_bytes):
                    band = stored._replace(regions=[region]).read(rows)
                    crc32 = zlib.crc32(regions.bytes_of(band), crc32)
                    self.meter.add(band.nbytes)
                if crc32 != piece["crc32"]:
                    raise DamagedFileError.at(region.file, f"{name} fails its checksum")

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """A tensor, or some of its rows, in memory of its own."""
        tensor = self.stored(name).read(rows)
        self.meter.add(tensor.nbytes)
        return tensor
