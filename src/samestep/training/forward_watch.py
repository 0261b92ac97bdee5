"""Notices state that forward passes carry from one micro-batch to the next, and so keep apart on each worker."""

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.parallel.buffers import Buffers
from samestep.tensors import fingerprint, is_dtensor
from samestep.torch_private import is_batch_norm, is_saved_buffer, uncompiled

# The modes in which each watched BatchNorm layer has run. Not an attribute of the hook, which a model's copies get.
_MODES: weakref.WeakKeyDictionary[nn.Module, set[bool]] = weakref.WeakKeyDictionary()


class _Held(NamedTuple):
    module: nn.Module
    key: str
    name: str
    is_buffer: bool
    is_saved: bool


class ForwardWatch:
    """Looks at the models' tensors other than weights before and after a pass."""

    def __init__(self, models: Mapping[str, nn.Module], buffers: Buffers, bitwise: bool, several: bool) -> None:
        """`several`: whether more than one worker makes an update."""
        self._models, self._buffers, self._bitwise, self._several = models, buffers, bitwise, several
        self._held: list[_Held] = []
        self._before: list[tuple[_Held, Tensor, int]] = []
        self._changes: Counter[str] = Counter()
        self._hooks: list[Any] = []
        self._trained: set[nn.Module] = set()

    def begin_pass(self, closely: bool) -> None:
        """Unless it looks `closely`, it follows only what `bitwise` refuses."""
        self.stop()
        if closely:
            self._held = self._find()
        watched = self._held if closely else [each for each in self._held if each.is_saved and self._bitwise]
        tensors = ((each, getattr(each.module, each.key, None)) for each in watched)
        self._before = [(each, tensor, fingerprint(tensor)) for each, tensor in tensors if isinstance(tensor, Tensor)]
        if closely and self._several and not self._bitwise:
            for layer in self._buffers.layers:
                _MODES[layer] = set()
                self._hooks.append(layer.register_forward_pre_hook(_note_mode))

    def end_pass(self) -> tuple[list[str], list[str]]:
        """What it found, in words for the user: what `bitwise` refuses, and what deserves only a warning."""
        before, doubts, suspicions = self._before, [], []
        for held, old, known in before:
            new = getattr(held.module, held.key, None)
            # A cache grows, and an attribute that gets a new tensor is most often an output kept for the script.
            is_other = not isinstance(new, Tensor) or new.shape != old.shape or (not held.is_buffer and new is not old)
            if held.is_saved and (is_other or fingerprint(new) != known):  # type: ignore[arg-type]
                doubts.append(self._of_saved(held))
            elif not is_other and fingerprint(new) != known:  # type: ignore[arg-type]
                self._changes[held.name] += 1
                if self._changes[held.name] == 2:  # Once may be a cache that was filled.
                    suspicions.append(_of_unsaved(held))
        for layer in self._buffers.layers if self._hooks else ():
            modes = _MODES.get(layer, set())
            self._trained |= {layer} if True in modes else set()
            if False in modes and layer in self._trained:
                doubts.append(
                    "a BatchNorm layer runs in eval mode during a step in which it also trains. On one worker it reads "
                    "the statistics of the step's earlier micro-batches, and on several it cannot: run that pass "
                    "before the training pass, or set bitwise=True, where it reads those of the step's start"
                )
        self.stop()
        return doubts, suspicions

    def merged(self) -> None:
        """The workers' statistics have been put together."""
        self._trained = set()

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._before = [], []

    def _find(self) -> list[_Held]:
        found = []
        for name, model in self._models.items():
            for path, module in uncompiled(model).named_modules(prefix=name):
                if is_batch_norm(module) or module in self._buffers.unshared:
                    continue
                for key, _ in module.named_buffers(recurse=False):
                    is_saved = is_saved_buffer(module, key)
                    if self._several or self._bitwise or not is_saved:
                        found.append(_Held(module, key, f"{path}.{key}", True, is_saved))
                tensors = (
                    key for key, value in vars(module).items() if type(value) is Tensor and not is_dtensor(value)
                )
                found += [_Held(module, key, f"{path}.{key}", False, False) for key in tensors]
        return found

    def _of_saved(self, held: _Held) -> str:
        name = held.name.partition(".")[2]
        consequence = "bitwise=True can follow only BatchNorm's statistics. Drop bitwise, or update"
        if not self._bitwise:
            consequence = "all take the main worker's value after each step. For one worker's result, update"
        return (
            f"buffer {name!r} changes in the forward pass, so its value depends on which micro-batches a worker runs: "
            f"{consequence} the buffer outside the micro-batch loop"
        )


def _of_unsaved(held: _Held) -> str:
    kind = "a buffer with persistent=False" if held.is_buffer else "a tensor that is no buffer"
    return (
        f"{held.name}, {kind}, keeps changing in the forward pass. Workers do not share it and checkpoints do not hold "
        "it, so if the model reads it, the result depends on the number of workers and on resumes: make it a "
        "persistent buffer, and update it outside the micro-batch loop"
    )


def _note_mode(layer: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and layer in _MODES:
        _MODES[layer].add(layer.training)
