"""Finds the first step at which two trials of a script differ, and the likely cause."""

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from samestep.cli.verify_probe import START, Record

Change = Literal["nothing", "workers", "resume"]
Evidence = Literal["start", "length", "data", "early batch", "input", "hyperparameter", "replicas", "result", "state"]

# By step, each worker's record.
History = dict[int, list[Record]]
Samples = dict[str, np.ndarray]

_UNSEEDED = "a generator with no seed, the clock, or the order of a set or of a directory's files"
_CAUSES: dict[tuple[Change, Evidence], str] = {
    ("nothing", "start"): f"randomness: build the model after the Engine, which seeds it, and look for {_UNSEEDED}",
    ("nothing", "data"): f"data: the dataset or its augmentation depends on {_UNSEEDED}",
    ("nothing", "result"): f"randomness: the step depends on {_UNSEEDED}, or on a kernel that bitwise=True would fix",
    ("workers", "start"): "randomness: the initial weights depend on the rank or on the number of workers",
    ("workers", "data"): "data: the dataset, sampler or augmentation depends on the rank, or draws from a generator "
    "of its own in place of torch's, NumPy's or Python's global one",
    ("workers", "length"): "data: the number of batches depends on the number of workers",
    ("workers", "hyperparameter"): "a schedule depends on the number of workers, or advances once per micro-batch",
    ("workers", "replicas"): "the script changes weights on some workers only, or with per-worker values",
    ("workers", "result"): "randomness: the step draws from a generator of its own or one seeded by rank; or it "
    "uses a value that each worker computes from its own micro-batches alone",
    ("workers", "state"): "it is updated once per micro-batch, or with values that each worker computes from its own "
    "micro-batches alone: update it once per step, and combine such values with engine.mean",
    ("resume", "early batch"): "unsaved state in the data: the loop fetches its next batch early, and a resume starts "
    "without it. Fetch each batch in the step that trains on it",
    ("resume", "input"): "unsaved state: a counter, a generator or an earlier step's batch goes into the model's "
    "input, and is missing from engine.checkpoint(..., extra={...})",
    ("resume", "state"): "unsaved state: pass it to engine.checkpoint(..., extra={...}), or if it is there, see that "
    "its state_dict is complete",
    ("resume", "data"): "unsaved state in the data: the dataset or sampler keeps a counter or a generator of its own",
    ("resume", "hyperparameter"): "unsaved state: pass the scheduler to engine.checkpoint(..., extra={...})",
    ("resume", "result"): "unsaved state: a counter, average or generator that the loop carries from step to step "
    "is missing from engine.checkpoint(..., extra={...})",
}


@dataclass
class Difference:
    """Where two trials first part."""

    step: int
    evidence: Evidence
    detail: str
    tensor: str | None = None

    def describe(self, change: Change, facts: dict[str, Any]) -> str:
        """What differs and the likely cause, given what was changed between the trials."""
        where = "before the first step" if self.step == START else f"at step {self.step}"
        tensor = f"\n    first tensor: {self.tensor}" if self.tensor else ""
        return f"DIFFERENT {where}: {self.detail}{tensor}\n    likely cause: {self._cause(change, facts)}"

    def _cause(self, change: Change, facts: dict[str, Any]) -> str:
        if change == "workers" and self.evidence != "start":
            if facts["strategy"] is None:
                return "strategy=None, with which each worker trains its own copy"
            if facts["batch_size_is"] == "per_worker" or facts["shard"] is False:
                return "data: with batch_size_is='per_worker' or shard=False, the batch depends on the workers"
            if facts["micro_batch_size"] is None and self.evidence == "result":
                return (
                    "randomness or batch statistics: without micro_batch_size, dropout, augmentation and BatchNorm "
                    "depend on the number of workers. Pass it to prepare_data_loader, and backward a weight if the "
                    "loss is not a mean over samples"
                )
        return _CAUSES.get((change, self.evidence), _CAUSES[change, "result"])


def first_difference(expected: History, found: History, steps: range, tolerance: float | None) -> Difference | None:
    """Compare these steps, to the bit or, with a `tolerance`, allowing for the order of addition."""
    for step in steps:
        if (step in expected) != (step in found):
            return Difference(step, "length", f"only {'the first' if step in expected else 'this'} run has this step")
        if step in expected and (difference := _compare(expected, found[step], step, tolerance)):
            return difference
    return None


def _compare(history: History, workers: list[Record], step: int, tolerance: float | None) -> Difference | None:
    expected, found = history[step][0], workers[0]
    if tolerance is None or step == START:
        tensor = _unequal(expected.checksums, found.checksums)
        losses_differ = repr(expected.losses) != repr(found.losses)
    else:
        tensor = first_drifted(history[START][0].samples, expected.samples, found.samples, tolerance)
        losses_differ = len(expected.losses) != len(found.losses) or not np.allclose(
            found.losses, expected.losses, rtol=tolerance, atol=tolerance * 1e-2, equal_nan=True
        )
    if step == START:
        return Difference(step, "start", "the initial weights differ", tensor) if tensor else None
    data_differs = _data(workers) != _data(history[step])
    # Without micro-batches of a fixed size, padding may differ with no effect.
    if data_differs and (tensor or losses_differ or expected.facts["micro_batch_size"] or len(workers) == 1):
        return Difference(step, "data", "the batch differs", tensor)
    for name, value in expected.hyperparameters.items():
        if not _close(other := found.hyperparameters.get(name), value, tolerance):
            return Difference(step, "hyperparameter", f"{name} is {other}, not {value}", tensor)
    if losses_differ:
        shown = [", ".join(f"{loss:.9g}" for loss in record.losses) for record in (found, expected)]
        loss = f"the loss is {shown[0]}, not {shown[1]}"
        if len(workers) == 1 and found.inputs != expected.inputs:
            if held := _held_input(history, step, found):
                return Difference(step, "early batch", f"the batch differs: the model gets {held}, so {loss}", tensor)
            same = "on the same batch from the loader, " if expected.data else ""
            return Difference(step, "input", f"{same}the model's input differs, and {loss}", tensor)
        return Difference(step, "result", f"on the same batch, {loss}" if expected.data else loss, tensor)
    for rank, other_worker in enumerate(workers):
        if replica := _unequal(found.checksums, other_worker.checksums):
            return Difference(step, "replicas", f"workers 0 and {rank} hold different weights", replica)
    if tensor:
        return Difference(step, "result", "the loss agrees, but the weights do not", tensor)
    if tolerance is None and (state := _unequal(expected.optimizer_checksums, found.optimizer_checksums)):
        return Difference(step, "result", "the weights agree, but the optimizer's state does not", state)
    return None


def _held_input(history: History, step: int, found: Record) -> str | None:
    """The variable in which the step before left the first input that differs, if it is a new one in each step."""
    if step - 1 not in history or step == 0:
        return None
    (before,), (expected,) = history[step - 1], history[step]
    first = next((digest for digest in expected.inputs if digest not in found.inputs), None)
    held = (path for path, value in before.values.items() if value.digest == first)
    return next((f"{path} from the step before" for path in held if first not in before.inputs), None)


def does_the_same_work(history: History) -> bool:
    """Whether all workers computed the very same losses in every step, so that their mean is one worker's."""
    steps = [workers for step, workers in history.items() if step != START and workers[0].own_losses]
    return bool(steps) and all(each.own_losses == workers[0].own_losses for workers in steps for each in workers)


def _close(found: Any, expected: Any, tolerance: float | None) -> bool:
    if tolerance is not None and isinstance(found, float) and isinstance(expected, float):
        return math.isclose(found, expected, rel_tol=1e-6)
    return repr(found) == repr(expected)


def _data(workers: list[Record]) -> dict[int, list[int]]:
    """Each field's samples in the order of the global batch."""
    joined: dict[int, list[int]] = {}
    for _, fields in sorted((item for record in workers for item in record.data.items()), key=itemgetter(0)):
        for number, samples in enumerate(fields):
            joined.setdefault(number, []).extend(samples)
    return joined


def _unequal(expected: dict[str, int], found: dict[str, int]) -> str | None:
    return next((name for name in expected | found if expected.get(name) != found.get(name)), None)


def first_drifted(start: Samples, expected: Samples, found: Samples, tolerance: float) -> str | None:
    """The first tensor that is off by more than `tolerance` of the way it has moved, if a quarter of all values are.

    A few may be off for no fault: Adam turns the rounding noise in a gradient that should be 0 into full-size updates.
    """
    moved, drifted = 0, {}
    for name, values in expected.items():
        other, origin = found.get(name), start.get(name)
        if other is None or other.shape != values.shape:
            return name
        origin = origin if origin is not None and origin.shape == values.shape else np.zeros_like(values)
        with np.errstate(invalid="ignore"):  # Masks hold infinities.
            distance, error = (np.linalg.norm(np.nan_to_num(values - each)) for each in (origin, other))
        moved += values.size if distance or error else 0
        if error > tolerance * distance + np.finfo(np.float32).eps * np.linalg.norm(values[np.isfinite(values)]):
            drifted[name] = values.size
    return next(iter(drifted)) if drifted and 4 * sum(drifted.values()) >= moved else None
