"""In what two records of one step differ: data, hyperparameters or arithmetic."""

import math
from operator import itemgetter
from typing import Any

from samestep.record.rows import RESULTS, Row

DATA, HYPERPARAMETERS, ARITHMETIC = "data", "hyperparameters", "arithmetic"
_inputs = itemgetter("samples", "batch", "contents", "lr", "options")


def differences(one: Row, other: Row) -> dict[str, str]:
    """For each of the three, what differs. Results count only where nothing else explains them."""
    found = {DATA: _data(one, other), HYPERPARAMETERS: _hyperparameters(one, other)}
    if not any(found.values()):
        changed = (key for key in RESULTS if differ(one.get(key), other.get(key)))
        found[ARITHMETIC] = "; ".join(f"{key} is {one[key]!r} against {other[key]!r}" for key in changed)
    return {cause: text for cause, text in found.items() if text}


def have_same_inputs(one: Row, other: Row) -> bool:
    """A quick look, after which only their results can differ."""
    try:
        return _inputs(one) == _inputs(other)
    except KeyError:
        return False


def differ(one: Any, other: Any) -> bool:
    """A value that one of the runs did not work out, such as a norm, differs from nothing. Nor does NaN from NaN."""
    return one != other and one is not None and other is not None and (one == one or other == other)


def distance(one: Row, other: Row) -> float:
    """The largest relative difference between their results."""
    largest = 0.0
    for key in RESULTS:
        a, b = one.get(key), other.get(key)
        if a != b and differ(a, b):
            if not (isinstance(a, int | float) and isinstance(b, int | float) and math.isfinite(a - b)):
                return math.inf
            largest = max(largest, abs(a - b) / max(abs(a), abs(b)))
    return largest


def changed_settings(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """Between two starts. A schedule moves the optimizers' options, so those count only for starts at one step."""
    if one.get("step") == other.get("step") and all(isinstance(each.get("options"), dict) for each in (one, other)):
        one, other = one | one["options"], other | other["options"]
    common = (key for key in one if key in other and key not in ("step", "options"))
    return [f"{key} is {one[key]} against {other[key]}" for key in common if one[key] != other[key]]


def _data(one: Row, other: Row) -> str:
    if differ(one.get("samples"), other.get("samples")):
        return f"the batch has {one['samples']} samples against {other['samples']}"
    if differ(one.get("batch"), other.get("batch")):
        return "the batch has other samples, or the same in another order"
    # The checksum is of the micro-batches, so it tells nothing if they were cut differently.
    if one.get("micro_batches") == other.get("micro_batches") and differ(one.get("contents"), other.get("contents")):
        return "the batch has the same indices, but other values"
    return ""


def _hyperparameters(one: Row, other: Row) -> str:
    if differ(one.get("lr"), other.get("lr")):
        return f"lr is {one['lr']!r} against {other['lr']!r}"
    if differ(one.get("options"), other.get("options")):
        return "an optimizer's option, clip_norm or the number of updates differs"
    return ""
