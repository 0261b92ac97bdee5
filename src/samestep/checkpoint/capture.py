"""A run's state, as the JSON and the slices of tensors that one worker contributes to a checkpoint."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samestep.checkpoint import frozen
from samestep.checkpoint.averages import capture_average
from samestep.checkpoint.in_place import sharing
from samestep.checkpoint.layout import identity, local_rows, parameter_names, plain_key
from samestep.checkpoint.model_state import model_state, unlisted
from samestep.checkpoint.per_worker import PerWorker
from samestep.checkpoint.run import Run, plain_dicts, state_of
from samestep.checkpoint.tree import encode
from samestep.tensors import is_dtensor, row_count

SECTIONS = ("models", "optimizers", "averages", "parts", "extra", "unlisted", "history", "exports")
ANY_WORKER = -1


@dataclass
class Slice:
    """Consecutive rows of a tensor, and the worker that writes them."""

    data: Tensor
    shape: list[int]
    offset: int
    writer: int


def _sections() -> dict[str, dict[str, Any]]:
    return {section: {} for section in SECTIONS}


@dataclass
class Snapshot:
    """One worker's view of a checkpoint. Its slices refer to the live tensors."""

    rank: int
    shared: dict[str, dict[str, Any]] = field(default_factory=_sections)
    own: dict[str, dict[str, Any]] = field(default_factory=_sections)
    slices: dict[str, Slice] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)
    """The state of the run's `Changes`, before it was encoded."""

    def add(self, tensor: Any, name: str, *, writer: int, rows: range | None = None, of: int = 0) -> str:
        """Register a tensor, or `rows` out `of` the rows of one, and return its name in the checkpoint."""
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise TypeError(f"cannot save {name}: only dense and COO tensors that hold data can be saved")
        shape, holder = list(tensor.shape), self.rank
        if is_dtensor(tensor):
            holder %= tensor.device_mesh.size()  # Of the replicas that hold a shard, the first writes it.
            rows, tensor = local_rows(tensor), tensor.to_local()
        elif rows is not None:
            shape[0] = of
        while name in self.slices:  # The keys 1 and "1" spell the same path.
            name += "'"
        offset, writer = (0, writer) if rows is None else (rows.start, holder)
        self.slices[name] = Slice(tensor.detach(), shape, offset, writer)
        return name

    def to_write(self) -> dict[str, Tensor]:
        """The slices that go in this worker's file."""
        return {name: s.data for name, s in self.slices.items() if s.writer == self.rank and s.data.numel()}


def choose_what_is_saved(run: Run, name: str, save: str | bool) -> None:
    """Take note of `prepare_model`'s `save`, once the model has its weights. All workers call this together."""
    if save is False:
        run.unsaved.add(name)
    elif save == "trainable":
        run.base_weights[name] = frozen.records(run.workers, "engine.prepare_model", _weights_of(run.models[name]))


def find_frozen(run: Run) -> None:
    """Find the weights of which the next `capture` keeps only checksums. All workers call this together."""
    for name, at_start in run.base_weights.items():
        run.frozen[name] = frozen.unchanged(run.workers, _weights_of(run.models[name]), at_start)


def _weights_of(model: nn.Module) -> dict[str, Tensor]:
    return frozen.candidates(model, model_state(model))


@torch.no_grad()
def capture(run: Run, extra: dict[str, Any], *, between_steps: bool = False) -> Snapshot:
    """Describe `run` and `extra` without copying a tensor or talking to another worker."""
    rank, world_size = run.workers.rank, run.workers.world_size
    snapshot = Snapshot(rank)
    separate = not run.replicated and world_size > 1

    def place(section: str, name: str, own: bool, writer: int) -> tuple[dict[str, Any], str, int]:
        if own:
            return snapshot.own[section], f"workers/{rank}/{section}/{name}", rank
        return snapshot.shared[section], f"{section}/{name}", writer

    optimized = {
        p for optimizer in run.optimizers.values() for group in optimizer.param_groups for p in group["params"]
    }

    def add_model(kind: str, name: str, model: nn.Module, writer: int) -> None:
        state = model_state(model)
        section, path, writer = place(kind, name, separate, writer)
        records = run.frozen.get(name, {}) if kind == "models" else {}
        plain = {plain_key(model, key): value for key, value in state.items()}
        stored = _model(snapshot, {key: value for key, value in plain.items() if key not in records}, path, writer)
        section[name] = {key: {frozen.TAG: records[key]} if key in records else stored[key] for key in plain}
        if tensors := unlisted(model, state, optimized):
            section, path, writer = place("unlisted", f"{kind}/{name}", separate, writer)
            section[f"{kind}/{name}"] = _model(snapshot, tensors, path, writer)

    for name, model in run.saved_models.items():
        add_model("models", name, model, ANY_WORKER)
        if rank == 0 and (layout := run.export_layout(model)) is not None:
            snapshot.shared["exports"][name] = layout
    saved = {parameter for model in run.saved_models.values() for parameter in model.parameters()}
    for name in run.unsaved:
        if any(
            each.requires_grad and each in optimized and each not in saved for each in run.models[name].parameters()
        ):
            raise ValueError(
                f"model {name!r} has save=False, but an optimizer trains it, so a resume would lose its training: "
                "prepare it with save='all' or 'trainable'"
            )
    for name, optimizer in run.optimizers.items():
        section, path, writer = place("optimizers", name, separate, ANY_WORKER)
        section[name] = _optimizer(snapshot, run, optimizer, path, writer)
    for name, average in run.averages.items():
        section, path, writer = place("averages", name, separate, ANY_WORKER)
        section[name] = capture_average(snapshot, average, run.rows, path, writer)
    for name, part in run.parts.items():
        section, path, writer = place("parts", name, part.per_worker, 0)
        section[name] = encode(part.state_dict(), path, partial(snapshot.add, writer=writer))
    for name, item in extra.items():
        if isinstance(item, nn.Module):
            add_model("extra", name, item, 0)
        else:
            section, path, writer = place("extra", name, separate or isinstance(item, PerWorker), 0)
            section[name] = encode(state_of(item), path, partial(snapshot.add, writer=writer))
    snapshot.changes = run.changes.state_dict(between_steps=between_steps)
    shared = sharing(plain_dicts(extra), run.shared_in_extra)
    for name, state in (("changes", snapshot.changes), ("sharing_in_extra", shared)):
        section, path, writer = place("history", name, separate, 0)
        section[name] = encode(state, path, partial(snapshot.add, writer=writer))
    _share_out(snapshot.slices, world_size)
    return snapshot


def _share_out(slices: dict[str, Slice], world_size: int) -> None:
    """Spread the tensors that every worker holds, so that each copies and writes about as much."""
    loads = [0] * world_size
    unassigned = sorted((-piece.data.nbytes, name) for name, piece in slices.items() if piece.writer == ANY_WORKER)
    for _, name in unassigned:
        writer = slices[name].writer = loads.index(min(loads))
        loads[writer] += slices[name].data.nbytes


def _model(snapshot: Snapshot, state: dict[str, Any], path: str, writer: int) -> dict[str, Any]:
    stored: dict[tuple[Any, ...], str] = {}

    def once(tensor: Tensor, name: str) -> str:
        if identity(tensor) not in stored:
            stored[identity(tensor)] = snapshot.add(tensor, name, writer=writer)
        return stored[identity(tensor)]

    return {key: encode(value, f"{path}/{key}", once) for key, value in state.items()}


def optimizer_kind(optimizer: Optimizer) -> str:
    """The name of the update rule, which is the same for torch's class and for ours."""
    inner = getattr(optimizer, "optimizer", None)
    return optimizer_kind(inner) if isinstance(inner, Optimizer) else type(optimizer).__name__


def _optimizer(snapshot: Snapshot, run: Run, optimizer: Optimizer, path: str, writer: int) -> dict[str, Any]:
    whole = dict(optimizer.state_dict())
    # After state_dict, as FSDP's modules show their sharded parameters again only once asked for theirs.
    names = parameter_names(run, optimizer)
    by_index = dict(whole.pop("state"))
    store = partial(snapshot.add, writer=writer)
    groups, state = [], {}
    for number, (saved, live) in enumerate(zip(whole.pop("param_groups"), optimizer.param_groups, strict=True)):
        options = {key: value for key, value in saved.items() if key not in ("params", "param_names")}
        params = [names[parameter] for parameter in live["params"]]
        groups.append({"params": params, "options": encode(options, f"{path}/groups/{number}", store)})
        for index, parameter in zip(saved["params"], live["params"], strict=True):
            values, rows, name = by_index.pop(index, None), run.rows.get(parameter), names[parameter]
            if values is None:
                continue
            if rows is None:
                state[name] = encode(values, f"{path}/{name}", store)
            elif rows:
                state[name] = _sharded_state(snapshot, values, f"{path}/{name}", rows, row_count(parameter.shape))
    other = encode({"state": by_index, **whole}, f"{path}/other", store)
    return {"kind": optimizer_kind(optimizer), "groups": groups, "state": state, "other": other}


def _sharded_state(snapshot: Snapshot, values: dict[Any, Any], path: str, rows: range, total: int) -> Any:
    """One parameter's state for some of its rows.

    Its tensors are cut by rows, and its dicts by key: each holder has entries of its own, as Shampoo has blocks.
    The rest is alike on all holders, and comes from the one with the first row.
    """
    whole = partial(snapshot.add, writer=snapshot.rank)
    if len(rows) == total:
        return encode(values, path, whole)

    def cut(tensor: Tensor, name: str) -> str:
        if tensor.dim() == 0:
            return whole(tensor, name) if rows.start == 0 else name
        if len(tensor) != len(rows):
            raise ValueError(f"cannot save {name}: it has {len(tensor)} rows for {len(rows)} rows of its parameter")
        return snapshot.add(tensor, name, writer=snapshot.rank, rows=rows, of=total)

    return {key: encode(v, f"{path}/{key}", whole if isinstance(v, dict) else cut) for key, v in values.items()}
