"""Keeps values as they are now: small ones by a copy, and large tensors by a checksum that tells of any change."""

import io
import pickle
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.checkpoint.layout import identity
from samestep.nested import dense_parts
from samestep.tensors import fingerprint, is_dtensor

MOST_COPIED_BYTES = 2**26
_BY_VALUE = (OrderedDict, Counter, defaultdict, deque, range, complex, PurePath, np.generic, np.dtype)
_BY_VALUE_OF_TORCH = (torch.Size, torch.device, torch.dtype)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def words_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Their memory, as integers."""
    parts = (torch.view_as_real(part) if part.is_complex() else part for each in tensors for part in dense_parts(each))
    return [part.detach().view(_WORDS.get(part.itemsize, torch.int64)) for part in parts]


def _sums(words: list[Tensor]) -> list[Tensor]:
    """They stay on the device. Unlike a tensor's version, they show a change through `.data` too."""
    return [each.sum(dtype=torch.int64 if each.dtype is torch.int64 else torch.int32) for each in words]


class Keeper:
    def __init__(self) -> None:
        self._objects: list[Any] = []  # what the pickles refer to
        self._kept: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}  # The original keeps its address taken.
        self._room = MOST_COPIED_BYTES
        self._watched: list[tuple[list[Tensor], list[Tensor]]] = []
        self._watched_ids: set[int] = set()

    def watch(self, tensors: list[Tensor], words: list[Tensor]) -> None:
        """`words` are `words_of` the tensors."""
        self._watched.append((tensors, _sums(words)))
        self._watched_ids.update(map(id, tensors))

    def has_changed(self) -> bool:
        """Whether any tensor that was not copied has."""
        pairs = ((_sums(words_of(tensors)), then) for tensors, then in self._watched)
        return not all(len(now) == len(then) and all(map(torch.equal, now, then)) for now, then in pairs)

    def tensor(self, tensor: Tensor) -> Tensor:
        """A copy while there is room, or else the tensor itself, which is then watched."""
        if id(tensor) in self._watched_ids:
            return tensor
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad:
            if (key := identity(tensor)) not in self._kept and tensor.nbytes <= self._room:
                self._kept[key], self._room = (tensor, tensor.clone()), self._room - tensor.nbytes
            if key in self._kept:
                return self._kept[key][1]
        self.watch([tensor], words_of([tensor]))
        return tensor

    def pickled(self, value: Any) -> bytes:
        """A copy that is made at the speed of C. It is for `unpickled` alone, and is never stored."""
        pickler = _Pickler(stream := io.BytesIO())
        pickler.keeper, pickler.fast = self, True  # Without a memo, equal values give equal bytes.
        pickler.dump(value)
        return stream.getvalue()

    def unpickled(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.objects = self._objects
        return unpickler.load()

    def digest(self, data: bytes) -> int | None:
        """Of the first value that was pickled. None if it has a tensor on a GPU, for which this would wait."""
        digest = zlib.crc32(data)
        for each in self._objects:
            if isinstance(each, Tensor) and (not each.is_cpu or is_dtensor(each)):
                return None
            if isinstance(each, Tensor):
                digest = fingerprint(each, digest)
            elif isinstance(each, np.ndarray):
                digest = zlib.crc32(each.tobytes(), digest)
        return digest

    def number_for(self, value: Any) -> int:
        if isinstance(value, Tensor):
            value = self.tensor(value)
        self._objects.append(value.copy() if type(value) is np.ndarray else value)
        return len(self._objects) - 1


def _numbered(number: int) -> Any:
    """In a pickle, it stands for one of the keeper's objects."""


class _Pickler(pickle.Pickler):
    keeper: Keeper

    def reducer_override(self, value: Any) -> Any:
        if value is _numbered or isinstance(value, _BY_VALUE + _BY_VALUE_OF_TORCH):
            return NotImplemented
        return _numbered, (self.keeper.number_for(value),)


class _Unpickler(pickle.Unpickler):
    objects: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.objects.__getitem__ if name == _numbered.__name__ else super().find_class(module, name)
