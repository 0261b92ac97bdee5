"""The files of one checkpoint: a JSON manifest, and one safetensors file of slices for each worker."""

import json
import re
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint import regions
from samestep.checkpoint.meter import Meter
from samestep.checkpoint.regions import DamagedFileError, Region, Stored
from samestep.checkpoint.storage import Local, Location, StrPath, location
from samestep.checkpoint.tree import DTYPES, MAX_DEPTH
from samestep.tensors import row_count

FORMAT = "samestep-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
MANIFEST_BYTES = 2**28
MANIFEST_DEPTH = 4 * MAX_DEPTH + 16  # A level of a value takes up to four of JSON, below the manifest's own.
DATA_FILE = re.compile(r"worker-\d+-[0-9a-f]{8}\.safetensors")
REQUESTS_AT_ONCE = 8  # to a URL, where each takes long to start

# By a data file's name and a tensor's: its type and shape there, and the byte at which it starts.
Headers = dict[str, dict[str, tuple[torch.dtype, tuple[int, ...], int]]]


def checksum(tensor: Tensor) -> int:
    """CRC-32 of the bytes of a contiguous CPU tensor."""
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def write_slices(file: Location, slices: dict[str, Tensor]) -> dict[str, int]:
    """Write one worker's slices, which are contiguous CPU tensors, and return the checksum of each."""
    # safetensors has no type for most complex numbers.
    tensors = regions.in_file_order(
        {name: torch.view_as_real(t) if t.is_complex() else t for name, t in slices.items()}
    )
    file.write([regions.header_for(tensors), *(regions.bytes_of(each) for each in tensors.values() if each.numel())])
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


def write_manifest(directory: Location, contents: dict[str, Any]) -> None:
    """Write the manifest that describes the files in `directory`."""
    manifest = {"format": FORMAT, "version": VERSION, **contents}
    manifest["crc32"] = _manifest_checksum(manifest)
    text = json.dumps(manifest, allow_nan=False)
    if len(text) > MANIFEST_BYTES:
        raise ValueError(
            f"its manifest would take {len(text):,} bytes, over the limit of {MANIFEST_BYTES:,}: "
            "keep long lists in extra as tensors or NumPy arrays"
        )
    (directory / MANIFEST).write([text.encode("ascii")])


def _parse(file: Location) -> Any:
    """No save goes past the limits, so a file that does is damaged."""
    too_deep = DamagedFileError.at(file, f"it nests over the limit of {MANIFEST_DEPTH} levels")
    if (size := regions.file_size(file)) > MANIFEST_BYTES:
        raise DamagedFileError.at(file, f"it has {size:,} bytes, over the limit of {MANIFEST_BYTES:,}")
    try:
        parsed = json.loads(file.read())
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


def read_manifest(directory: Location) -> dict[str, Any]:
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

    def __init__(
        self, directory: StrPath | Location, manifest: dict[str, Any] | None = None, headers: Headers | None = None
    ) -> None:
        """What is given is not read again."""
        self.directory = location(directory)
        self.manifest = manifest or read_manifest(self.directory)
        self.headers = headers or dict(self._for_each(self._header, self.manifest["files"]))
        self.tensors: dict[str, Any] = self.manifest["tensors"]
        self.meter = Meter(f"reading {directory}", shown=False)
        self.fetched: dict[str, tuple[range, Tensor]] = {}
        """Rows of tensors that are in memory already."""

    def _for_each(self, action: Callable[[str], Any], names: Iterable[str]) -> list[Any]:
        if isinstance(self.directory, Local):
            return list(map(action, names))
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            return list(threads.map(action, names))

    def _header(self, name: str) -> tuple[str, dict[str, Any]]:
        file, size = self.directory / name, self.manifest["files"][name]
        if (found := regions.file_size(file)) != size:
            raise DamagedFileError.at(file, f"it has {found} bytes instead of {size}")
        tensors = regions.read_header(file)
        return name, {key: (each.dtype, each.shape, each.regions[0].start) for key, each in tensors.items()}

    def stored(self, name: str) -> Stored:
        """Where a tensor's rows are. It raises unless each slice is in its file, with the right type and shape."""
        entry = self.tensors[name]
        dtype, shape, found = DTYPES[entry["dtype"]], tuple(entry["shape"]), []
        for piece in entry["slices"]:
            file, in_file = self.directory / piece["file"], self.headers.get(piece["file"], {}).get(name)
            if in_file is None:
                raise DamagedFileError.at(file, f"it lacks {name}")
            sliced = (piece["rows"], *shape[1:]) if shape else ()
            if in_file[:2] != (dtype.to_real(), (*sliced, 2) if dtype.is_complex else sliced):
                raise DamagedFileError.at(file, f"{name} has the wrong type or shape")
            rows = range(piece["offset"], piece["offset"] + piece["rows"])
            found.append(Region(file, in_file[2], rows))
        return Stored(dtype, shape, found)

    def check_headers(self) -> None:
        """Raise unless each slice is in its file. This reads none of their bytes."""
        for name in self.tensors:
            self.stored(name)

    def verify(self, names: Iterable[str]) -> None:
        """Raise unless every slice of these tensors matches its checksum."""
        self._for_each(self._verify, names)

    def _verify(self, name: str) -> None:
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
        stored = self.stored(name)
        rows = stored.rows if rows is None or not stored.shape else rows
        held, tensor = self.fetched.get(name, (range(0), None))
        if tensor is None or rows.start < held.start or rows.stop > held.stop:
            tensor = stored.read(rows)
            self.meter.add(tensor.nbytes)
            return tensor
        if rows == held and name.startswith("optimizers/"):  # The bulk, which is asked for once.
            return self.fetched.pop(name)[1]
        return (tensor[rows.start - held.start : rows.stop - held.start] if stored.shape else tensor).clone()
