"""Puts workers' evaluation results together into those of one process."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from samestep.nested import children, map_leaves, rebuild
from samestep.workers.group import Workers


def check_same_data(fingerprints: list[Any]) -> None:
    """Refuses to go on if workers took their shares from different global batches."""
    if any(fingerprint != fingerprints[0] for fingerprint in fingerprints):
        raise RuntimeError(
            "the workers disagree on what this batch holds, so samples would be lost or repeated. A sampler must draw "
            "only from torch's, NumPy's or Python's global generator, or seed its own alike everywhere; a dataset that "
            "gives each worker other samples needs shard=False; and every worker must start a loader equally often"
        )


def gather(workers: Workers, value: Any, samples: int | None, fingerprint: int) -> Any:
    """All workers' per-sample `value`s, joined in rank order. This worker has `samples` of them, if that is known."""
    parts = [(value, samples, fingerprint)]
    if workers.world_size > 1:
        # A clone, because pickle would send all of the tensor that a slice was taken from.
        sent = map_leaves(lambda tensor: tensor.detach().to("cpu", copy=True), value, torch.is_tensor)
        parts = workers.exchange("engine.gather", (None if samples == 0 else sent, samples, fingerprint))
    check_same_data([each for _, _, each in parts])
    kept = [(part, count) for part, count, _ in parts if count != 0]
    return _join([part for part, _ in kept], [count for _, count in kept], value)


def _join(parts: list[Any], counts: list[int | None], own: Any) -> Any:
    first = parts[0]
    if isinstance(first, torch.Tensor | np.ndarray):
        if isinstance(first, torch.Tensor):
            parts = [part.detach().to(getattr(own, "device", part.device)) for part in parts]
        parts = [part if part.ndim else part[None] for part in parts]
        if len({part.shape[1:] for part in parts}) > 1:
            return [sample for part in parts for sample in part]
        return torch.cat(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)
    if first is None:
        return None
    if (items := children(first)) is None:
        return parts
    if type(first) in (list, tuple) and _are_samples(parts, counts):
        return type(first)(_placed(sample, own) for part in parts for sample in part)
    columns = [[part[key] for key in first] if isinstance(first, Mapping) else children(part) or [] for part in parts]
    owns = children(own) or []
    owns = owns if len(owns) == len(items) else items
    joined = [_join(list(column), counts, like) for *column, like in zip(*columns, owns, strict=True)]
    return rebuild(first, joined)


def _are_samples(parts: list[Any], counts: list[int | None]) -> bool:
    """Tells a list of samples, such as strings or ragged tensors, from a list of per-sample things, such as [x, y]."""
    if len({len(part) for part in parts}) > 1:
        return True
    if not any(hasattr(item, "shape") or children(item) is not None for item in parts[0]):
        return True
    if any(count is None or len(part) != count for part, count in zip(parts, counts, strict=True)):
        return False
    return not all(_has_rows(item, len(part)) for part in parts for item in part)


def _has_rows(value: Any, rows: int) -> bool:
    if hasattr(value, "shape"):
        return tuple(value.shape[:1]) == (rows,)
    items = children(value)
    if not items:
        return False
    return all(_has_rows(item, rows) for item in items) or (isinstance(items[0], str) and len(items) == rows)


def _placed(sample: Any, own: Any) -> Any:
    device = next((item.device for item in children(own) or [] if isinstance(item, torch.Tensor)), None)
    return map_leaves(lambda tensor: tensor.detach().to(device), sample, torch.is_tensor)


def mean(workers: Workers, value: float | torch.Tensor, weight: float | torch.Tensor, fingerprint: int) -> Any:
    """Σ weight·value / Σ weight over the workers, in float64. A value of weight 0 is dropped, even if it is NaN."""
    if not float(weight) >= 0:
        raise ValueError(f"weight={weight!r} must be a number of items, 0 or more")
    exact = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    own = [fingerprint, float(weight), *exact.flatten().tolist()]
    rows = torch.tensor(workers.exchange("engine.mean", own), dtype=torch.float64, device="cpu")
    check_same_data(rows[:, 0].tolist())
    rows = rows[rows[:, 1] > 0]
    weights, values = rows[:, 1:2], rows[:, 2:]
    result = (values[0] if len(rows) == 1 else (weights * values).sum(0) / weights.sum()).view(exact.shape)
    if not isinstance(value, torch.Tensor):
        return result.tolist()
    return result.to(value.device, value.dtype if value.is_floating_point() else torch.get_default_dtype())
