"""One optimizer's stored state, matched to its parameters by name and cut to what this worker holds."""

from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.capture import optimizer_kind
from samestep.checkpoint.format import Reader
from samestep.checkpoint.layout import local_rows, named_parameters, parameter_names, read_shard
from samestep.checkpoint.overrides import IMPLEMENTATION, STORAGE, override_groups
from samestep.checkpoint.run import Run, mismatch
from samestep.checkpoint.tree import decode, dtype_name, tensor_name
from samestep.tensors import is_dtensor, row_count


class OptimizerLoad:
    """Building it checks the fit and works out `groups`, the param groups that `apply` will give the optimizer."""

    def __init__(
        self,
        run: Run,
        reader: Reader,
        name: str,
        stored: dict[str, Any],
        overrides: dict[str, Any],
        history: dict[str, Any],
    ) -> None:
        self._run, self._reader, self._stored, self._name, self._history = run, reader, stored, name, history
        self._optimizer, self._what = run.optimizers[name], f"optimizer {name!r}"
        self._names = parameter_names(run, self._optimizer)
        self.warnings: list[str] = []
        if stored["kind"] != optimizer_kind(self._optimizer):
            raise ValueError(
                f"{self._what} is {optimizer_kind(self._optimizer)} here and {stored['kind']} in the checkpoint. "
                "To load only the weights, pass models_only=True"
            )
        live = self._regrouped = self._regroup()
        parameters = dict.fromkeys(parameter for group in live for parameter in group["params"])
        self._indices = {parameter: index for index, parameter in enumerate(parameters)}
        if len(stored["groups"]) != len(live):
            raise ValueError(
                f"{self._what} has {len(live)} param groups here and {len(stored['groups'])} in the checkpoint. "
                "Build it with the groups that the stored run started with, or that it had when it was saved"
            )
        self.groups = [self._group(number, group, stored["groups"][number]) for number, group in enumerate(live)]
        override_groups(self.groups, overrides)
        if overrides and hasattr(self._optimizer, "_recheck_group"):
            for group, own in zip(self.groups, live, strict=True):  # Ours would refuse later, with the weights loaded.
                self._optimizer._recheck_group(group | {"params": own["params"]})

    def apply(self) -> None:
        """Hand the optimizer its groups and its state. It needs no state beforehand."""
        optimizer, state = self._optimizer, self._stored["state"]
        groups_before = len(optimizer.param_groups)
        if self._regrouped is not optimizer.param_groups:
            self._set_groups()
        if self._copies_state:
            optimizer.state.clear()  # Or the old state and the new would be on the device together.
        whole = decode(self._stored["other"], self._reader.read, self._run.workers.device)
        for parameter, index in self._indices.items():
            if (name := self._names[parameter]) in state and self._run.rows.get(parameter, True):
                whole["state"][index] = self._parameter_state(parameter, state[name])
        if self._copies_state and type(optimizer).load_state_dict.__module__.startswith("samestep."):
            whole["disposable"] = True  # It lets go of each tensor once it has its copy.
        optimizer.load_state_dict({**whole, "param_groups": self.groups})
        if not self._copies_state:
            self._undo_casts(whole["state"])
        self._run.changes.groups.loaded(self._name, groups_before, self._history)

    @property
    def _copies_state(self) -> bool:
        """Whether this is one of our optimizers, which copy the state that they load, from any device."""
        return hasattr(self._optimizer, "all_states")

    def _regroup(self) -> list[dict[str, Any]]:
        """The live groups, or if training has changed which parameters are in which, those that it has led to."""
        live, stored = self._optimizer.param_groups, self._stored["groups"]
        wanted = [sorted(group["params"]) for group in stored]
        found = [sorted(self._names[parameter] for parameter in group["params"]) for group in live]
        known = {name: parameter for parameter, name in named_parameters(self._run).items()}
        may_change = self._run.changes.groups.may_become(self._name, wanted, self._history)
        if wanted == found or not may_change or any(name not in known for names in wanted for name in names):
            return live
        self._names |= {known[name]: name for names in wanted for name in names}
        groups = []
        for number, group in enumerate(stored):
            if number < len(live) and wanted[number] == found[number]:
                groups.append(live[number])
                continue
            options = decode(group["options"], self._reader.read, self._run.workers.device)
            base = live[number] if number < len(live) else self._optimizer.defaults
            groups.append(base | options | {key: base[key] for key in IMPLEMENTATION if key in base})
            groups[-1]["params"] = [known[name] for name in group["params"]]
            if live and "param_names" in live[0]:
                groups[-1]["param_names"] = [name.rpartition("/")[2] for name in group["params"]]
        return groups

    def _set_groups(self) -> None:
        live = self._optimizer.param_groups
        same = 0
        while same < min(len(live), len(self._regrouped)) and live[same] is self._regrouped[same]:
            same += 1
        del live[same:]
        for group in self._regrouped[same:]:
            # The rate is a scheduler's, which add_param_group might refuse. The load brings it.
            self._optimizer.add_param_group(group | {"lr": abs(group["lr"])} if "lr" in group else dict(group))
        self._run.adopt(self._optimizer)

    def _undo_casts(self, given: dict[Any, Any]) -> None:
        """torch's `load_state_dict` casts all state to its parameter's type, counts and fp32 sums too, and strings."""
        for parameter, index in self._indices.items():
            stored, loaded = given.get(index), self._optimizer.state.get(parameter)
            if not isinstance(stored, dict) or not isinstance(loaded, dict):
                continue
            weight = self._reader.tensors.get(f"models/{self._names[parameter]}")
            has_its_stored_type = weight is not None and weight["dtype"] == dtype_name(parameter.dtype)
            for key, value in stored.items():
                cast = loaded.get(key)
                if isinstance(value, str) and isinstance(cast, str):
                    loaded[key] = value
                elif isinstance(value, Tensor) and isinstance(cast, Tensor) and key != "step":
                    was_cast = cast.shape == value.shape and cast.dtype == parameter.dtype != value.dtype
                    if was_cast and (has_its_stored_type or not value.is_floating_point()):
                        loaded[key] = value.to(cast.device)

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
            value = self._reader.read(name, self._run.rows.get(parameter))
            if value.shape != parameter.shape:
                return value
            # torch's fused optimizers walk a weight and its state together, so channels_last must stay so.
            return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)

        if not self._copies_state or not isinstance(stored, dict):
            return decode(stored, fetch, self._run.workers.device)
        copied = {"weight_rest", *(key for state in self._optimizer.all_states for key in state.keys)}  # type: ignore[attr-defined]
        rows = local_rows(parameter) if is_dtensor(parameter) else self._run.rows.get(parameter)
        values = {}
        for key, data in stored.items():
            name = tensor_name(data)
            if key in copied and name is not None:
                # On the host, so that the optimizer's copy is the only one on the device.
                follows_rows = self._reader.tensors[name]["shape"][:1] == [row_count(parameter.shape)]
                values[key] = self._reader.read(name, rows if follows_rows else None)
            else:
                values[key] = decode(data, fetch, self._run.workers.device)
        return values
