"""One optimizer's stored state, matched to its parameters by name and cut to what this worker holds."""

from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.capture import optimizer_kind
from samestep.checkpoint.format import Reader
from samestep.checkpoint.layout import parameter_names, read_shard
from samestep.checkpoint.overrides import IMPLEMENTATION, STORAGE, override_groups
from samestep.checkpoint.run import Run, mismatch
from samestep.checkpoint.tree import decode, tensor_name
from samestep.tensors import is_dtensor, row_count


class OptimizerLoad:
    """Building it checks the fit and works out `groups`, the param groups that `apply` will give the optimizer."""

    def __init__(self, run: Run, reader: Reader, name: str, stored: dict[str, Any], overrides: dict[str, Any]) -> None:
        self._run, self._reader, self._stored = run, reader, stored
        self._optimizer, self._what = run.optimizers[name], f"optimizer {name!r}"
        self._names = parameter_names(run, self._optimizer)
        self._indices = {parameter: index for index, parameter in enumerate(self._names)}
        self.warnings: list[str] = []
        live = self._optimizer.param_groups
        if stored["kind"] != optimizer_kind(self._optimizer):
            raise ValueError(
                f"{self._what} is {optimizer_kind(self._optimizer)} here and {stored['kind']} in the checkpoint. "
                "To load only the weights, pass models_only=True"
            )
        if len(stored["groups"]) != len(live):
            raise ValueError(
                f"{self._what} has {len(live)} param groups here and {len(stored['groups'])} in the checkpoint. "
                "Add every group before loading; its parameters may stay frozen until they are needed"
            )
        self.groups = [self._group(number, group, stored["groups"][number]) for number, group in enumerate(live)]
        override_groups(self.groups, overrides)
        if overrides and hasattr(self._optimizer, "_recheck_group"):
            for group, own in zip(self.groups, live, strict=True):  # Ours would refuse later, with the weights loaded.
                self._optimizer._recheck_group(group | {"params": own["params"]})

    def apply(self) -> None:
        """Hand the optimizer its state. It needs none beforehand."""
        whole, state = decode(self._stored["other"], self._reader.read, self._run.workers.device), self._stored["state"]
        for parameter, name in self._names.items():
            if name in state and self._run.rows.get(parameter, True):
                whole["state"][self._indices[parameter]] = self._parameter_state(parameter, state[name])
        self._optimizer.load_state_dict({**whole, "param_groups": self.groups})

    def _group(self, number: int, live: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
        what = f"{self._what}, param group {number}"
        here = dict.fromkeys(self._names[parameter] for parameter in live["params"])
        if problem := mismatch(what, here, dict.fromkeys(stored["params"])):
            raise ValueError(problem)
        options = decode(stored["options"], self._reader.read, self._run.workers.device)
        if "state_dtype" not in live and options.get("state_dtype", torch.float32) != torch.float32:
            raise ValueError(
                f"{what}: the state is stored as {options['state_dtype']}, "
                f"which only samestep's {self._stored['kind']} reads"
            )
        for key in STORAGE:
            if key in live and options.get(key, live[key]) != live[key]:
                self.warnings.append(f"{what}: {key} is {live[key]} and was {options[key]}, so the state is converted")
        kept = {key: live[key] for key in IMPLEMENTATION if key in live}
        return {**live, **options, **kept, "params": [self._indices[parameter] for parameter in live["params"]]}

    def _parameter_state(self, parameter: Tensor, stored: Any) -> Any:
        # What is nested, such as Shampoo's preconditioners, belongs to the whole parameter whatever its shape.
        direct = {tensor_name(value) for value in stored.values()} if isinstance(stored, dict) else set()

        def fetch(name: str) -> Tensor:
            shape = self._reader.tensors[name]["shape"]
            if name not in direct or not shape or shape[0] != row_count(parameter.shape):
                return self._reader.read(name)
            if is_dtensor(parameter):
                return read_shard(self._reader, name, parameter)
            value = self._reader.view(name, self._run.rows.get(parameter))
            if value.shape != parameter.shape:
                return value.clone()
            # torch's fused optimizers walk a weight and its state together, so channels_last must stay so.
            return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)

        return decode(stored, fetch, self._run.workers.device)
