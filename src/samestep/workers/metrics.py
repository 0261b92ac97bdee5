"""Puts workers' evaluation results together into those of one process, once it is known that they share a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch

from samestep.nested import map_leaves
from samestep.reporting import warn
from samestep.workers.group import Workers
from samestep.workers.joining import Joiner


class BatchCheck(NamedTuple):
    """What workers compare of a global batch. It travels as one 32-bit number, a share's `fingerprint`."""

    exact: int = 0
    """A checksum of what cannot differ in a correct run, such as the indices."""
    sketch: int = 0
    """A checksum that also looks inside objects, which might hold something of their process."""
    repeated: bool = False
    """Whether two workers, each with batches of its own, have been seen to read the same samples."""

    def pack(self) -> int:
        return self.exact % 2**16 + self.sketch % 2**15 * 2**16 + self.repeated * 2**31

    @classmethod
    def unpack(cls, number: int) -> Self:
        return cls(exact=number % 2**16, sketch=number // 2**16 % 2**15, repeated=number >= 2**31)


_DISAGREEMENT = (
    "the workers disagree on what this batch holds, so samples would be lost or repeated. A sampler or a stream must "
    "draw only from torch's, NumPy's or Python's global generator, or seed its own alike everywhere; one that gives "
    "each worker other samples needs shard=False; and every worker must start a loader equally often"
)


def check_same_data(fingerprints: list[Any], *, repeats_matter: bool = True) -> None:
    """Refuses or warns if the workers' shares, which are about to be put together, do not make one global batch."""
    checks = [BatchCheck.unpack(int(number)) for number in fingerprints]
    if len({check.exact for check in checks}) > 1:
        raise RuntimeError(_DISAGREEMENT)
    if len({check.sketch for check in checks}) > 1:
        warn(_DISAGREEMENT)
    if repeats_matter and len(checks) > 1 and any(check.repeated for check in checks):
        warn(
            "two workers read the same samples from a loader with shard=False, so each of those counts twice: pass "
            "shard=True to have them split, or let the dataset or the sampler give each rank its own"
        )


def gather(workers: Workers, value: Any, samples: int | None, fingerprint: int, lists: str | None = None) -> Any:
    """All workers' per-sample `value`s, joined in rank order. This worker has `samples` of them, if that is known."""
    if lists not in (None, "samples", "fields"):
        raise ValueError(f"lists={lists!r} is unknown: use 'samples' for one item each, or 'fields' for [x, y]")
    parts = [(value, samples, fingerprint)]
    if workers.world_size > 1:
        # A clone, because pickle would send all of the tensor that a slice was taken from.
        sent = map_leaves(lambda tensor: tensor.detach().to("cpu", copy=True), value, torch.is_tensor)
        parts = workers.exchange("engine.gather", (None if samples == 0 else sent, samples, fingerprint))
    check_same_data([each for _, _, each in parts])
    kept = [(part, count) for part, count, _ in parts if count != 0]
    return Joiner([count for _, count in kept], lists).join([part for part, _ in kept], value)


def mean(workers: Workers, value: Any, weight: float | torch.Tensor, fingerprint: int) -> Any:
    """Σ weight·value / Σ weight over the workers, in float64. A value of weight 0 is dropped, even if it is NaN."""
    if not float(weight) >= 0:
        raise ValueError(f"weight={weight!r} must be a number of items, 0 or more")
    own = {path: _in_float64(part).flatten().tolist() for path, part in _parts(value)}
    fingerprints, weights, everyone = zip(
        *workers.exchange("engine.mean", (fingerprint, float(weight), own)), strict=True
    )
    if any(each.keys() != own.keys() for each in everyone):
        keys = [[".".join(map(str, path)) for path in each] for each in everyone]
        raise ValueError(f"engine.mean needs the same keys from every worker, and got {keys}: give each all of them")
    for path in everyone[0]:
        if len(set(lengths := [len(each[path]) for each in everyone])) > 1:
            raise ValueError(
                f"engine.mean needs as many numbers from every worker, and got {lengths}: "
                "take the mean over the samples first, or use engine.gather"
            )
    check_same_data(list(fingerprints), repeats_matter=False)
    column = _in_float64(weights)[:, None]
    counts = column[:, 0] > 0

    def averaged(part: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(part, Mapping):
            return {key: averaged(item, (*path, key)) for key, item in part.items()}
        rows = _in_float64([each[path] for each in everyone])[counts]
        result = rows[0] if len(rows) == 1 else (column[counts] * rows).sum(0) / column.sum()
        result = result.view(_in_float64(part).shape)
        if not isinstance(part, torch.Tensor):
            return result.tolist()
        return result.to(part.dtype if part.is_floating_point() else torch.get_default_dtype()).to(part.device)

    return averaged(value, ())


def _parts(value: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """What nested dicts hold, each with the keys that lead to it."""
    if not isinstance(value, Mapping):
        return [(path, value)]
    return [part for key, item in value.items() for part in _parts(item, (*path, key))]


def _in_float64(value: Any) -> torch.Tensor:
    # Each move and each cast is a call of its own, since a call that does both may cast on a device with no float64.
    on_host = map_leaves(lambda tensor: tensor.detach().cpu(), value, torch.is_tensor)
    return torch.as_tensor(on_host, dtype=torch.float64, device="cpu")
