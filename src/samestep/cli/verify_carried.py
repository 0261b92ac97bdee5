"""Compares what the script's variables carry from step to step, whether or not it has reached the weights yet."""

from dataclasses import replace

from samestep.cli.verify_compare import Difference, History, first_drifted
from samestep.cli.verify_probe import START, Record
from samestep.cli.verify_variables import Value
from samestep.reporting import listing


def repeatable(first: History, again: History) -> History:
    """The first run without the values that differ in a second plain one, such as times and file names."""
    noisy = {
        path
        for step in first.keys() & again.keys()
        for path in first[step][0].values
        if _digest(first, step, path) != _digest(again, step, path)
    }
    return {
        step: [replace(record, values={path: value for path, value in record.values.items() if path not in noisy})]
        for step, (record,) in first.items()
    }


def lost_state(expected: History, resumed: History, kill_after: int) -> tuple[Difference | None, list[str]]:
    """What the loop changed before the kill, and a resume neither brought back nor worked out again.

    Returns the difference in what is surely training state, and the other variables, which may be only for logging.
    """
    if kill_after not in expected.keys() & resumed.keys():
        return None, []
    last = max(expected.keys() & resumed.keys())
    bound = {value.variable for value in resumed[last][0].values.values()}

    def changes(path: str, steps: range) -> bool:
        return len({_digest(expected, step, path) for step in steps if step in expected}) > 1

    sure: list[str] = []
    others: list[str] = []
    for path, value in expected[kill_after][0].values.items():
        differs = all(_digest(expected, step, path) != _digest(resumed, step, path) for step in (kill_after, last))
        if not (differs and value.variable in bound and changes(path, range(START, kill_after))):
            continue
        # A tensor that is no longer updated may be an evaluation's leftover, and one that is missing a cache's.
        is_live_tensor = value.kind == "tensor" and path in resumed[last][0].values
        is_live_tensor = is_live_tensor and changes(path, range(kill_after - 1, last + 1))
        (sure if is_live_tensor or value.kind in ("state", "generator") else others).append(path)
    difference = _state_difference(expected[kill_after][0], resumed[kill_after][0], sure, "did not come back")
    named = _variables(expected[kill_after][0], sure)
    return difference, [name for name in _variables(expected[kill_after][0], others) if name not in named]


def reset_variables(expected: History, resumed: History, kill_after: int) -> list[str]:
    """The variables that the loop changed before the kill, and that the resumed run began with other values of."""
    before = expected[kill_after - 1][0]
    paths = [
        path
        for path, value in before.values.items()
        if path in resumed[START][0].values
        and value.digest not in (_digest(expected, START, path), _digest(resumed, START, path))
    ]
    return _variables(before, paths)


def unlike_state(expected: History, found: History, tolerance: float | None) -> Difference | None:
    """The first step at which a scheduler, a moving average or the like differs between numbers of workers."""
    start = expected[START][0].values
    for step in sorted(expected.keys() & found.keys() - {START}):
        ours, theirs = expected[step][0].values, found[step][0].values
        state = {path: value for path, value in ours.items() if value.kind == "state" and path in theirs}
        paths = [path for path, value in state.items() if value.digest != theirs[path].digest]
        if tolerance is not None:
            paths = [path for path in paths if state[path].sample is None] + _drifted_state(
                start, state, theirs, tolerance
            )
        if paths:
            return _state_difference(expected[step][0], found[step][0], paths, "came out differently")
    return None


def _drifted_state(
    start: dict[str, Value], expected: dict[str, Value], found: dict[str, Value], tolerance: float
) -> list[str]:
    """For each variable that has drifted, its first tensor or number that has."""
    drifted = []
    for variable in dict.fromkeys(value.variable for value in expected.values()):
        paths = [path for path, value in expected.items() if value.variable == variable and value.sample is not None]
        origin, ours, theirs = (
            {path: sample for path in paths if path in values and (sample := values[path].sample) is not None}
            for values in (start, expected, found)
        )
        if path := first_drifted(origin, ours, theirs, tolerance):
            drifted.append(path)
    return drifted


def _digest(history: History, step: int, path: str) -> str | None:
    value = history[step][0].values.get(path)
    return None if value is None else value.digest


def _variables(record: Record, paths: list[str]) -> list[str]:
    return list(dict.fromkeys(record.values[path].variable for path in paths))


def _state_difference(expected: Record, found: Record, paths: list[str], how: str) -> Difference | None:
    if not paths:
        return None
    lines = [f"{listing(_variables(expected, paths))} {how}"]
    for variable in _variables(expected, paths)[:5]:
        path = next(path for path in paths if expected.values[path].variable == variable)
        ours, theirs = expected.values[path].digest, found.values[path].digest if path in found.values else "missing"
        is_checksum = ours.startswith(("tensor ", "generator ", "text "))
        lines.append(f"{path} differs" if is_checksum else f"{path} is {theirs}, not {ours}")
    return Difference(expected.index, "state", "\n    ".join(lines))
