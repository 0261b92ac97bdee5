"""Checks a loader's training batches against the past: its own before a resume, and other loaders'."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from samestep.data.holdings import Holdings, held_by, mentions, own_generators, state_of, tables_in
from samestep.data.indexed import generators_of
from samestep.data.share import Place, Share
from samestep.data.sketches import Trace, sketch
from samestep.reporting import warn

_OPENING_ROWS = 16


def with_due_checked(shares: Iterator[tuple[Share, Place]], start: Place, name: str) -> Iterator[tuple[Share, Place]]:
    """`shares`, which go on from `start`, with a warning if the first is not the batch that was due there."""
    first = next(shares, None)
    if start.due is not None and (first is None or first[0].trace.sketch != start.due):
        warn(
            f"loader {name!r} does not go on with the batch that was due after {start.batches} of epoch {start.epoch}, "
            "so samples may be lost or repeated. A sampler or a stream is read again up to its place, and must then "
            "give what it gave before: draw from the global generators or seed in set_epoch, and change its settings "
            "only between epochs. Under StatefulDataLoader, a stream's state_dict must hold all its state; Hugging "
            "Face's leaves out the shuffle buffer, so give that one a plain DataLoader"
        )
    if first is not None:
        yield first
        del first
        yield from shares


class Opening(NamedTuple):
    """How a loader's first epoch of training began."""

    sketch: int
    rows: list[int]
    drawn: bool


@dataclass(eq=False)
class History:
    """How a loader's epochs have begun. It is part of the loader's state in a checkpoint."""

    user: DataLoader
    name: str
    holdings: Holdings
    others: "weakref.WeakSet[History]"
    several_models: Callable[[], bool]
    first: Opening | None = None
    varies: bool = False
    """Whether the epochs are known to differ from each other."""
    _resumed: bool = False
    _repeated_first: int | None = None
    """The epoch that followed a resume, if it began as the first did."""

    def __post_init__(self) -> None:
        self.others.add(self)
        dataset = self.user.dataset
        self._has_own_epochs = isinstance(dataset, IterableDataset) and not hasattr(dataset, "set_epoch")
        self._generators = own_generators(dataset) if self._has_own_epochs and not mentions(dataset, "seed") else []
        self._state_at_start = self._own_state()

    def epoch_begins(self, epoch: int, trace: Trace) -> None:
        resumed, self._resumed = self._resumed, False
        if epoch == 0:
            self.first = Opening(trace.sketch, list(trace.rows[:_OPENING_ROWS]), trace.drawn)
            self._warn_if_shuffled_as_another(self.first)
        elif self.first is not None and self._has_own_epochs and not trace.drawn:
            # No batch is due at the end of an epoch, as reading one would have begun the next.
            if trace.sketch != self.first.sketch:
                self.varies = True
            elif resumed:
                self._repeated_first = epoch
            if self.varies and self._repeated_first is not None:
                warn(
                    f"loader {self.name!r} began epoch {self._repeated_first}, after the resume, as it began epoch 0, "
                    "though its stream changes from one epoch to the next: derive the order from the number that "
                    "set_epoch gets, or draw from the global generators"
                )
                self._repeated_first = None

    def state_dict(self, place: Place) -> dict[str, Any]:
        # After one epoch, the only sign that the next would differ is that the stream's own state has moved.
        moved = place.ended and place.epoch == 0 and self._own_state() != self._state_at_start
        return {"first": self.first and self.first._asdict(), "varies": self.varies or moved}

    def load_state_dict(self, state: dict[str, Any], place: Place) -> None:
        self.first = Opening(**state["first"]) if state.get("first") else None
        self.varies, self._resumed, self._repeated_first = state.get("varies", False), place.ended, None

    def _own_state(self) -> list[Any]:
        """The stream's own generators and counts of epochs."""
        if not self._has_own_epochs:
            return []
        held = held_by(self.user.dataset, through_code=False)
        counts = [value for path, value in held if type(value) is int and "epoch" in path]
        return [*counts, *(sketch(state_of(generator)) for generator in self._generators)]

    def _has_data_of(self, other: "History") -> bool:
        if self.user.dataset is other.user.dataset:
            return True
        if self.holdings.identity != other.holdings.identity:
            return False
        tables, others = tables_in(self.user.dataset).values(), tables_in(other.user.dataset).values()
        # A dataset that was built twice alike, in a run with several models, is most likely one for each.
        built_twice = self.holdings == other.holdings and not any(a is b for a in tables for b in others)
        return not (built_twice and self.several_models())

    def _warn_if_shuffled_as_another(self, own: Opening) -> None:
        for other in self.others:
            if other is self or other.first is None:
                continue
            one_generator = any(a is b for a in generators_of(self.user) for b in generators_of(other.user))
            same_order = all(a == b for a, b in zip(own.rows, other.first.rows, strict=False))
            if same_order and (one_generator or (own.drawn and other.first.drawn)) and self._has_data_of(other):
                warn(
                    f"loader {self.name!r} shuffles its data exactly as loader {other.name!r} did, so it begins with "
                    "the samples that one has trained on: give its DataLoader, sampler or stream a generator of its "
                    "own, as in generator=torch.Generator().manual_seed(1)"
                )
                return
