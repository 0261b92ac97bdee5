"""A model's state, got and given back whatever its own `state_dict` and `load_state_dict` leave out, add or alter."""

import inspect
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint import frozen
from samestep.checkpoint.format import Reader
from samestep.checkpoint.layout import identity, local_rows, plain_key
from samestep.checkpoint.regions import bands
from samestep.checkpoint.run import mismatch
from samestep.checkpoint.tree import decode, tensor_name
from samestep.reporting import listing, warn
from samestep.tensors import fingerprint, is_dtensor
from samestep.torch_private import is_saved_buffer, local_shard
from samestep.workers import Workers


def _takes(method: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(method).parameters
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def model_state(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict`, with its parameters themselves if it can give them."""
    return model.state_dict(keep_vars=True) if _takes(model.state_dict, "keep_vars") else model.state_dict()


def hand_over(model: nn.Module, state: dict[str, Any]) -> list[str]:
    """Call the model's `load_state_dict`, and return the keys for which it has no use."""
    # Not strictly: bitsandbytes, for one, lists keys that it does not read, and an adapter leaves out its base.
    takes_strict = _takes(model.load_state_dict, "strict")
    result = model.load_state_dict(state, strict=False) if takes_strict else model.load_state_dict(state)
    return list(getattr(result, "unexpected_keys", ()))


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers, by plain key."""
    buffers = (
        (f"{path}.{name}".lstrip("."), buffer)
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_saved_buffer(module, name)
    )
    return {plain_key(model, key): tensor for key, tensor in chain(model.named_parameters(), buffers)}


def unlisted(model: nn.Module, state: Mapping[str, Any], optimized: Collection[Tensor]) -> dict[str, Tensor]:
    """What can change in training, and is in the model's `state` only as a converted copy or not at all."""
    listed = {identity(value) for value in state.values() if isinstance(value, Tensor)}
    return {
        key: tensor
        for key, tensor in own_tensors(model).items()
        if identity(tensor) not in listed
        and (not isinstance(tensor, nn.Parameter) or tensor.requires_grad or tensor in optimized)
    }


class ModelLoad:
    """Building it checks that the stored state fits, apart from the `reshaped` buffers, and changes nothing."""

    def __init__(
        self,
        what: str,
        model: nn.Module,
        reader: Reader,
        device: torch.device,
        stored: dict[str, Any],
        stored_unlisted: dict[str, Any],
        reshaped: Collection[str] = (),
    ) -> None:
        self._what, self._model, self._reader, self._device = what, model, reader, device
        self._stored, self._stored_unlisted = stored, stored_unlisted
        state = {plain_key(model, key): value for key, value in model_state(model).items()}
        if problem := mismatch(what, dict.fromkeys([*state, *(key for key in reshaped if key in stored)]), stored):
            raise ValueError(problem)
        own = own_tensors(model)
        if problem := mismatch(what, (), [key for key in stored_unlisted if key not in own and key not in reshaped]):
            raise ValueError(problem)
        for tensors, entries in ((state, stored), (own, stored_unlisted)):
            self._check_fit({key: tensors[key] for key in entries if key not in reshaped}, entries)

    def check_frozen(self, workers: Workers) -> str | None:
        """Why the weights of which only checksums are stored are not the model's. All workers call this together."""
        wanted = {key: record for key, data in self._stored.items() if (record := frozen.record_in(data))}
        if not wanted:
            return None
        tensors = frozen.candidates(self._model, model_state(self._model))
        found = frozen.records(workers, "loading a checkpoint", {key: tensors[key] for key in wanted if key in tensors})
        if not (other := [key for key in wanted if found.get(key) != wanted[key]]):
            return None
        return (
            f"{self._what} has other frozen weights than the stored run had, in {listing(other)}. With "
            "save='trainable' a checkpoint holds only their checksums: give the model the same base weights, in the "
            "same type and precision"
        )

    def apply(self) -> None:
        """Load through the model's own method, for whatever else that does, and then see to each tensor."""
        state = model_state(self._model)
        keys = {key: plain_key(self._model, key) for key in state}
        held = {identity(tensor) for tensor in own_tensors(self._model).values()}
        filled: dict[str, int] = {}
        for key, value in state.items():
            data = self._stored[keys[key]]
            if frozen.record_in(data):
                state[key] = value.detach()
            elif (name := _plain_tensor(key, value, data)) is None:
                state[key] = decode(data, self._reader.read, self._device)
            elif is_dtensor(value) or (self._is_like(value, name) and identity(value) in held):
                self._overwrite(value, name)  # Here, or there would be a second copy of the whole model.
                state[key], filled[key] = value.detach(), _mark(value)
            else:
                state[key] = self._reader.read(name)
        unused = hand_over(self._model, state)
        del state

        own = own_tensors(self._model)
        held = {identity(tensor) for tensor in own.values()}
        elsewhere = {}
        for key, value in model_state(self._model).items():
            if key in keys and (name := _plain_tensor(key, value, self._stored[keys[key]])) is not None:
                if key not in filled or filled[key] != _mark(value):
                    self._overwrite(value, name)
                if identity(value) not in held and not is_dtensor(value):
                    elsewhere[key] = name
        for key, data in self._stored_unlisted.items():
            if (name := tensor_name(data)) is not None:
                self._overwrite(own[key], name)
        if elsewhere:
            self._check_outcome(elsewhere, unused)

    def _check_fit(self, tensors: dict[str, Any], entries: dict[str, Any]) -> None:
        tied: dict[tuple[Any, ...], str] = {}
        for key, value in tensors.items():
            if (name := _plain_tensor(key, value, entries[key])) is None or nn.parameter.is_lazy(value):
                continue
            if (shape := self._reader.tensors[name]["shape"]) != list(value.shape):
                raise ValueError(
                    f"{self._what}: {key} has shape {list(value.shape)} here and {shape} in the checkpoint"
                )
            if entries[first := tied.setdefault(identity(value), key)] != entries[key]:
                raise ValueError(f"{self._what}: {first} and {key} are tied here and separate in the checkpoint")

    def _is_like(self, tensor: Tensor, name: str) -> bool:
        stored = self._reader.stored(name)
        return type(tensor) in (Tensor, nn.Parameter) and (tensor.dtype, tensor.shape) == (stored.dtype, stored.shape)

    def _overwrite(self, tensor: Tensor, name: str) -> None:
        if nn.parameter.is_lazy(tensor) or list(tensor.shape) != self._reader.tensors[name]["shape"]:
            return
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            for band, rows in bands(local_shard(tensor), local_rows(tensor)) if is_dtensor(tensor) else bands(tensor):
                band.copy_(self._reader.read(name, rows))

    def _check_outcome(self, names: dict[str, str], unused: list[str]) -> None:
        """These tensors may have been copies that `state_dict` made, so that writing to them has changed nothing."""
        state, wrong = model_state(self._model), []
        for key, name in names.items():
            found, stored = state[key].detach().cpu(), self._reader.read(name)
            if found.shape != stored.shape or not _same_bits(found, stored.to(found.dtype)):
                wrong.append(key)
        problem = f"{self._what} has been loaded, but {listing(wrong)} in its state_dict differs from the checkpoint's"
        if set(wrong) & set(unused):
            raise ValueError(
                f"{problem}, and its load_state_dict does not read that: build it as the stored run did, from the "
                "same base weights and with the same quantization"
            )
        if wrong:
            warn(f"{problem}: its load_state_dict must undo what its state_dict does, or the run will differ")


def _plain_tensor(key: str, value: Any, data: Any) -> str | None:
    """The stored tensor's name, if the entry is a tensor on both sides, and so must keep its shape."""
    return tensor_name(data) if isinstance(value, Tensor) and not key.endswith("_extra_state") else None


def _mark(tensor: Tensor) -> int:
    return fingerprint(local_shard(tensor) if is_dtensor(tensor) else tensor)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(each.contiguous().reshape(-1).view(torch.uint8) for each in (first, second)))
