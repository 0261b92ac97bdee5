"""The files of one checkpoint: a JSON manifest, and one safetensors file of slices for each worker."""

import contextlib
import errno
import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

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


class DamagedCheckpointError(ValueError):
    """A file of a checkpoint is missing, or does not hold what was written to it."""

    @classmethod
    def at(cls, file: Path, fault: str) -> "DamagedCheckpointError":
        return cls(f"{file} is damaged: {fault}")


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


def map_tensors(file: Path) -> Any:
    """Open a safetensors file for reading."""
    try:
        os.fspath(file).encode()
    except UnicodeEncodeError:
        # safetensors takes only UTF-8 paths, and a descriptor's path is one.
        with file.open("rb") as stream:
            return safe_open(f"/dev/fd/{stream.fileno()}", framework="pt")
    return safe_open(file, framework="pt")


def write_tensors(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write and sync a safetensors file."""
    try:
        save_file(tensors, file, metadata)
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        if code is None:
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(file)) from None
    # safetensors makes its files private; whoever may read the directory should be able to read them.
    with contextlib.suppress(OSError):  # Some mounts have one mode for all files.
        file.chmod(file.parent.stat().st_mode & 0o664)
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
    too_deep = DamagedCheckpointError.at(file, f"it nests over the limit of {MANIFEST_DEPTH} levels")
    if not file.is_file():
        raise DamagedCheckpointError.at(file, "it is missing")
    if (size := file.stat().st_size) > MANIFEST_BYTES:
        raise DamagedCheckpointError.at(file, f"it has {size:,} bytes, over the limit of {MANIFEST_BYTES:,}")
    try:
        parsed = json.loads(file.read_bytes())
    except ValueError:
        raise DamagedCheckpointError.at(file, "it is not valid JSON") from None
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
        raise DamagedCheckpointError.at(file, "it is not the manifest of a samestep checkpoint")
    if manifest["version"] > VERSION:
        raise ValueError(
            f"{file} has format version {manifest['version']}, and this samestep reads versions up to {VERSION}: "
            "upgrade samestep to load it"
        )
    if manifest.get("crc32") != _manifest_checksum(manifest):
        raise DamagedCheckpointError.at(file, "its checksum does not match")
    try:
        check_coverage(manifest["tensors"])
        if not all(DATA_FILE.fullmatch(name) for name in manifest["files"]):
            raise ValueError("it names a file that is not a worker's")
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpointError.at(file, f"{error!r}") from None
    return manifest


class Reader:
    """One checkpoint, opened for reading. Files are mapped, so only the rows that are asked for are read."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = read_manifest(directory)
        self.tensors: dict[str, Any] = self.manifest["tensors"]
        self._files = {name: self._open(name, size) for name, size in self.manifest["files"].items()}

    def _open(self, name: str, size: int) -> Any:
        file = self.directory / name
        try:
            # Opened here first: safetensors reports a file that may not be read as one that is not there.
            with file.open("rb") as stream:
                found = stream.seek(0, os.SEEK_END)
        except FileNotFoundError:
            raise DamagedCheckpointError.at(file, "it is missing") from None
        if found != size:
            raise DamagedCheckpointError.at(file, f"it has {found} bytes instead of {size}")
        try:
            return map_tensors(file)
        except SafetensorError as error:
            raise DamagedCheckpointError.at(file, f"its header cannot be read ({error})") from None

    def _slice(self, name: str, piece: dict[str, Any]) -> Tensor:
        entry = self.tensors[name]
        dtype, shape = DTYPES[entry["dtype"]], entry["shape"]
        try:
            tensor = self._files[piece["file"]].get_tensor(name)
        except (SafetensorError, KeyError):
            raise DamagedCheckpointError.at(self.directory / piece["file"], f"it lacks {name}") from None
        if dtype.is_complex and tensor.dtype == dtype.to_real() and tensor.shape[-1:] == (2,):
            tensor = torch.view_as_complex(tensor)
        if tensor.dtype != dtype or list(tensor.shape) != ([piece["rows"], *shape[1:]] if shape else []):
            raise DamagedCheckpointError.at(self.directory / piece["file"], f"{name} has the wrong type or shape")
        return tensor

    def check_headers(self) -> None:
        """Raise unless each slice is in its file, with the right type and shape. This reads none of their bytes."""
        for name, entry in self.tensors.items():
            for piece in entry["slices"]:
                self._slice(name, piece)

    def verify(self, names: Iterable[str]) -> None:
        """Raise unless every slice of these tensors matches its checksum."""
        for name in names:
            for piece in self.tensors[name]["slices"]:
                if checksum(self._slice(name, piece)) != piece["crc32"]:
                    raise DamagedCheckpointError.at(self.directory / piece["file"], f"{name} fails its checksum")

    def view(self, name: str, rows: range | None = None) -> Tensor:
        """A tensor, or some of its rows. It may be a view of the mapped file: copy it before keeping it."""
        entry = self.tensors[name]
        shape = entry["shape"]
        if not shape:
            return self._slice(name, entry["slices"][0])
        if rows is None:
            rows = range(shape[0])
        parts = []
        for piece in entry["slices"]:
            start, stop = max(rows.start - piece["offset"], 0), min(rows.stop - piece["offset"], piece["rows"])
            if start < stop:
                parts.append(self._slice(name, piece)[start:stop])
        if not parts:
            return torch.empty(len(rows), *shape[1:], dtype=DTYPES[entry["dtype"]], device="cpu")
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def read(self, name: str) -> Tensor:
        """A whole tensor, in memory of its own."""
        return self.view(name).clone()
