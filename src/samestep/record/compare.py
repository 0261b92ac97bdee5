"""In what two records of one step differ: data, hyperparameters or arithmetic."""

import math
from typing import Any

from samestep.record.rows import RESULTS, Row

DATA, HYPERPARAMETERS, ARITHMETIC = "data", "hyperparameters", "arithmetic"


def differences(one: Row, other: Row) -> dict[str, str]:
    """For each of the three, what differs. Results count only where nothing else explains them."""
    found = {DATA: _data(one, other), HYPERPARAMETERS: _hyperparameters(one, other)}
    if not any(found.values()):
        changed = (key for key in RESULTS if differ(one.get(key), other.get(key)))
        found[ARITHMETIC] = "; ".join(f"{key} is {one[key]!r} against {other[key]!r}" for key in changed)
    return {cause: text for cause, text in found.items() if text}


def differ(one: Any, other: Any) -> bool:
    """A value that one of the runs did not work out, such as a norm, differs from nothing. Nor does NaN from NaN."""
    return one != other and one is not None and other is not None and (one == one or other == other)


def distance(one: Row, other: Row) -> float:
    """The largest relative difference between their results."""
    pairs = [(one[key], other[key]) for key in RESULTS if differ(one.get(key), other.get(key))]
    if not all(isinstance(each, int | float) and math.isfinite(each) for pair in pairs for each in pair):
        return math.inf
    return max((abs(a - b) / max(abs(a), abs(b)) for a, b in pairs), default=0.0)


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
