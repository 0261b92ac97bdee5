"""What the training loop has changed on prepared models and optimizers, as against what the script set before it.

A checkpoint holds each changed setting with the value that it started from. A resume brings the change back where the
script still starts from that value, and leaves alone whatever the script now sets otherwise.
"""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from samestep.checkpoint.param_groups import ParamGroups
from samestep.checkpoint.settings import Setting, Value, assign, observe, owners, value_of
from samestep.reporting import listing

if TYPE_CHECKING:
    from samestep.checkpoint.run import Run

Values = dict[Setting, Value]


@dataclass
class _Resumed:
    """Loaded changes, which the script's own lines may undo on its way to the loop that had got furthest."""

    changes: dict[Setting, tuple[str | None, Any]]
    step: int
    loops: int
    displaced: Values
    """What the script had set where the load has put something else."""


def _mark(values: Values, setting: Setting) -> str | None:
    return values[setting].mark if setting in values else None


def _differing(before: Values, now: Values) -> set[Setting]:
    return {setting for setting, value in now.items() if value.mark != _mark(before, setting)}


def _kept(values: Values) -> Values:
    return {setting: value._replace(content=copy.deepcopy(value.content)) for setting, value in values.items()}


def _is_mode(setting: Setting) -> bool:
    return (setting.name, setting.kind) == ("training", "attribute")


def _without_partial_caches(values: Values, unstorable: set[Setting]) -> Values:
    """`values` without what may describe a cache, such as its length, in a module where the cache itself is missing."""
    incomplete = {setting.owner for setting in unstorable if setting.kind != "hooks"}
    left_out = unstorable | _flags_of_set_up(values, unstorable)

    def stands_alone(setting: Setting, value: Value) -> bool:
        return setting.kind in ("requires_grad", "buffer shape") or _is_mode(setting) or type(value.content) is float

    return {
        setting: value
        for setting, value in values.items()
        if setting not in left_out and (setting.owner not in incomplete or stands_alone(setting, value))
    }


def _flags_of_set_up(values: Values, unstorable: set[Setting]) -> set[Setting]:
    """The flags that may say "this is set up" of something unstorable in their module, such as hooks."""
    paths = [f"{setting.owner}." for setting in unstorable]
    flags = (each for each in values if each.kind == "attribute" and type(values[each].content) is bool)
    return {
        flag
        for flag in flags
        if not _is_mode(flag) and any(path.startswith(f"{flag.owner}.".replace("/.", "/")) for path in paths)
    }


class Changes:
    """Watches one run. It is before its first loop, in a loop, or after one. Nothing here talks to another worker."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.groups = ParamGroups(run)
        self._loops = 0
        self._in_loop = False
        self._start: Values = {}
        """At the start of the first loop."""
        self._set_by_script: Values = {}
        """The same, with what the script has set between loops since."""
        self._left: Values | None = None
        """At the end of the latest loop, unless training has gone on since."""
        self._changed_once: set[Setting] = set()
        self._resumed: _Resumed | None = None

    def seen_in(self, run: "Run") -> "Changes":
        """The same history, for copies of the run's models and optimizers."""
        other = copy.copy(self)
        other._run, other.groups = run, self.groups.seen_in(run)
        return other

    def begin(self) -> None:
        """A backward pass starts. Training without `engine.steps` counts as one loop from its first on."""
        if not self._loops or self._left is not None:
            self._enter()
            self._resumed = None
            self.groups.enter_loop(is_plain=True)

    def enter_loop(self) -> None:
        """An `engine.steps` loop starts, even if it has no step left to take."""
        if not self._in_loop:
            self._in_loop = True
            self._enter()
            self._repeat_load()
            self.groups.enter_loop(is_plain=False)

    def leave_loop(self) -> None:
        if self._in_loop:
            self._in_loop = False
            self.groups.leave_loop()
            self._left = self._observe()

    def state_dict(self, *, between_steps: bool) -> dict[str, Any]:
        """The changes so far, as plain values and tensors."""
        now = self._observe() if self._loops else {}
        changed = (_differing(self._start, now) | self._changed_once) & now.keys()
        # What has been prepared since the last loop is all the script's.
        known = {setting.owner for setting in self._start}
        changed = {setting for setting in changed if setting.owner in known}
        if not between_steps:  # A save in the middle of an evaluation must not leave later training in eval mode.
            changed -= self._modes_of_evaluating_models(now)
        unstorable = {setting for setting in changed if not now[setting].is_storable}
        values = {setting: now[setting] for setting in sorted(changed)}
        stored = _without_partial_caches(values, unstorable)
        hooks = {setting for setting in unstorable if setting.kind == "hooks"}
        doubtful = (unstorable - hooks) | _flags_of_set_up(values, hooks)
        lost = [setting for setting in doubtful if self._was_chosen(setting)]
        records = [[*setting, _mark(self._start, setting), value.content] for setting, value in stored.items()]
        if not self._loops and self._resumed is not None:
            records = [[*setting, *change] for setting, change in self._resumed.changes.items()]
        return {
            "loops": self._loops,
            "settings": records,
            "lost": sorted(map(str, lost)),
            "param_groups": self.groups.state_dict(),
        }

    def reshaped_buffers(self, state: dict[str, Any]) -> dict[Setting, Any]:
        """The buffers that loading `state` would make anew, because the loop has, with their shapes and types."""
        changes = self._to_set(state, self._observe())
        return {setting: content for setting, content in changes.items() if setting.kind == "buffer shape"}

    def load_state_dict(self, state: dict[str, Any], step: int, *, models_only: bool) -> None:
        """Take on the changes of a checkpoint of this step. With `models_only`, those that its buffers need."""
        if models_only:
            self._assign(self.reshaped_buffers(state))
            return
        now = self._observe()
        to_set = self._to_set(state, now)
        # A script that has switched to evaluation, and loads the best model, means to evaluate it.
        waiting = self._modes_of_evaluating_models(now)
        to_set = {setting: content for setting, content in to_set.items() if setting not in waiting}
        if not self._loops:
            displaced = self._before_any_load(now)
            displaced = _kept({setting: displaced[setting] for setting in to_set if setting in displaced})
            self._resumed = _Resumed(stored_changes(state), step, state.get("loops", 0), displaced)
        else:
            self._resumed = None
        self._assign(to_set)
        if self._left is not None:
            self._left |= {setting: value_of(content) for setting, content in to_set.items()}

    def _enter(self) -> None:
        self._loops += 1
        now = self._observe()
        if self._loops == 1:
            self._start = _kept(self._before_any_load(now))
            self._set_by_script = dict(self._start)
        elif self._left is not None:
            by_script = _kept({setting: now[setting] for setting in _differing(self._left, now)})
            known = {setting.owner for setting in self._start}
            self._start |= {setting: value for setting, value in by_script.items() if setting.owner not in known}
            self._changed_once |= {setting for setting in by_script if setting.owner in known}
            self._set_by_script |= by_script
        self._left = None
        if self._resumed is not None:
            self._changed_once |= _fitting(self._resumed.changes, self._start).keys()

    def _repeat_load(self) -> None:
        """The script's lines before this loop have run again, and may have undone what the load had set."""
        resumed = self._resumed
        if resumed is not None and resumed.step == self._run.steps_done and self._loops <= max(resumed.loops, 1):
            due = _fitting(resumed.changes, self._start)
            self._assign({setting: content for setting, content in due.items() if setting.kind != "buffer shape"})
        else:
            self._resumed = None

    def _before_any_load(self, now: Values) -> Values:
        """`now`, but for what a load has put there and the script has not set since."""
        if self._resumed is None:
            return now
        before = dict(now)
        for setting, (start, content) in self._resumed.changes.items():
            if _mark(now, setting) == value_of(content).mark:
                if setting in self._resumed.displaced:
                    before[setting] = self._resumed.displaced[setting]
                elif start is None:
                    del before[setting]
        return before

    def _to_set(self, state: dict[str, Any], now: Values) -> dict[Setting, Any]:
        """What to assign, to get from `now` to where the stored run was."""
        if not self._loops:
            before = self._before_any_load(now)
            back = {s: before[s].content for s in _differing(now, before) if before[s].is_storable}
            return back | _fitting(stored_changes(state), before)
        stored = _fitting(stored_changes(state), self._start)
        if self._left is None:  # Without `engine.steps`, nothing tells the loop's changes from the script's.
            return stored
        # This run has trained, so it first takes back its own loops' changes. What the script has just set stays.
        own = {setting: self._set_by_script[setting] for setting in _differing(now, self._set_by_script) & now.keys()}
        unstorable = {setting for setting, value in own.items() if not (value.is_storable and now[setting].is_storable)}
        back = {setting: value.content for setting, value in _without_partial_caches(own, unstorable).items()}
        just_set = _differing(self._left, now)
        return {setting: content for setting, content in (back | stored).items() if setting not in just_set}

    def _was_chosen(self, setting: Setting) -> bool:
        """Whether it started as something like a function or a number. A cache starts empty, and builds itself."""
        start = self._start.get(setting)
        if start is None or setting.name.startswith("_"):
            return False
        return not start.is_storable or isinstance(start.content, int | float | str)

    def _modes_of_evaluating_models(self, now: Values) -> set[Setting]:
        """The train or eval modes in each model that is in eval mode as a whole."""
        modes = {setting for setting in now if _is_mode(setting)}
        by_model = ({s for s in modes if s.owner.startswith(f"models/{name}/")} for name in self._run.models)
        return {setting for own in by_model if not any(now[each].content for each in own) for setting in own}

    def _observe(self) -> Values:
        return observe(owners(self._run.models, self._run.optimizers))

    def _assign(self, contents: dict[Setting, Any]) -> None:
        found = owners(self._run.models, self._run.optimizers)
        for setting, content in contents.items():
            if setting.owner in found:
                assign(found[setting.owner], setting, copy.deepcopy(content), self._run.workers.device)


def stored_changes(state: dict[str, Any]) -> dict[Setting, tuple[str | None, Any]]:
    """Each stored change, as the mark of its starting value and its content."""
    return {Setting(*setting): (start, content) for *setting, start, content in state.get("settings", ())}


def _fitting(changes: dict[Setting, tuple[str | None, Any]], start: Values) -> dict[Setting, Any]:
    """The changes that began from what this script starts with."""
    return {setting: content for setting, (mark, content) in changes.items() if _mark(start, setting) == mark}


def lost_changes(state: dict[str, Any]) -> str | None:
    """A warning of what the loop had changed and a checkpoint cannot hold."""
    if not state.get("lost"):
        return None
    return (
        f"the loop has replaced {listing(state['lost'])} with something that a checkpoint cannot hold, or set it along "
        "with hooks, so a resume does not bring it back: set it from step.index at every step"
    )
