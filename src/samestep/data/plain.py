"""Decides which iterator over a loader a checkpoint keeps the place of, and which goes on from there after a load.

A script iterates a loader plainly to train on it, to take a batch of it in each step, to evaluate, or to have a look.
The first two must go on where they were, and the others must start afresh. They differ in when they ask for batches.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any, Literal

from samestep.data.share import Place
from samestep.reporting import warn

Use = Literal["loop", "steps", "generator", "look"]
"""A loop outside `engine.steps`; an iterator kept over steps; one that a generator keeps; or none of these so far."""


@dataclass
class Clock:
    """Where an engine's script is, as far as its loaders can tell."""

    steps_begun: int = 0
    in_step: bool = False
    iterators: "weakref.WeakSet[PlainEpoch]" = field(default_factory=weakref.WeakSet)

    @property
    def step(self) -> int | None:
        return self.steps_begun if self.in_step else None


@dataclass(eq=False)
class PlainEpoch:
    """One iterator over a loader."""

    made_in: int | None
    """The step in which `iter` was called."""
    by_generator: bool
    use: Use = "look"
    place: Place | None = None
    given: int = 0
    steps_begun: int = 0
    """By the time of its latest batch."""
    others_given: "weakref.WeakKeyDictionary[PlainEpoch, int]" = field(default_factory=weakref.WeakKeyDictionary)
    """How many batches each open iterator had given by then."""


class PlainEpochs:
    """The iterators over one loader."""

    def __init__(self, name: str, clock: Clock) -> None:
        self._name, self._clock = name, clock
        self._unstarted: weakref.WeakSet[PlainEpoch] = weakref.WeakSet()
        self._open: list[PlainEpoch] = []
        self._stored: tuple[Place, Use] | None = None
        self._kept_one_ended_in: int | None = None

    def make(self, by_generator: bool) -> PlainEpoch:
        epoch = PlainEpoch(self._clock.step, by_generator)
        self._unstarted.add(epoch)
        return epoch

    def start(self, epoch: PlainEpoch) -> Place | None:
        """The stored place, if this is the iterator that should go on from it."""
        self._unstarted.discard(epoch)
        self._open.append(epoch)
        self._clock.iterators.add(epoch)
        if self._stored is None:
            return None
        place, use = self._stored
        an_older_one_waits = epoch.made_in is not None and any(each.made_in is None for each in self._unstarted)
        goes_on = {
            "loop": True,
            "steps": self._clock.in_step and not an_older_one_waits,
            "generator": self._clock.in_step and epoch.by_generator,
            "look": False,
        }
        if not goes_on[use]:
            return None
        self._stored, epoch.use = None, use
        return place

    def advance(self, epoch: PlainEpoch, place: Place) -> None:
        step = self._clock.step
        if self._stored is not None and epoch.given and self._was_left_alone(epoch):
            self._stored = None
            warn(
                f"the script keeps an iterator over loader {self._name!r} while it trains, but the resume could not "
                "tell that it was the stored run's, so it has started a new epoch: make it once, before the loop, and "
                "take its batches only inside the loop"
            )
        if step is None:
            epoch.use = "loop" if epoch.use == "look" else epoch.use
        elif epoch.by_generator:
            epoch.use = "generator"
        elif step != epoch.made_in or step == self._kept_one_ended_in or epoch.use == "loop":
            epoch.use = "steps"
        epoch.place, epoch.given, epoch.steps_begun = place, epoch.given + 1, self._clock.steps_begun
        epoch.others_given = weakref.WeakKeyDictionary({other: other.given for other in self._clock.iterators})

    def end(self, epoch: PlainEpoch) -> None:
        self._open.remove(epoch)
        self._clock.iterators.discard(epoch)
        if epoch.use == "steps":
            self._kept_one_ended_in = self._clock.step
        if self._stored is not None and self._stored[1] == "look":
            self._stored = None

    def unfinished(self) -> tuple[Place, Use] | None:
        """The place that a checkpoint keeps."""
        found = [(each.place, self._use_of(each)) for each in reversed(self._open) if each.place is not None]
        found += [self._stored] if self._stored else []
        found.sort(key=lambda item: item[1] == "look")
        return found[0] if found and not found[0][0].ended else None

    def state_dict(self) -> dict[str, Any]:
        place, use = self.unfinished() or (None, None)
        return {"plain_place": place and place._asdict(), "plain_use": use}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        place = state["plain_place"]
        self._stored = (Place(**place), state.get("plain_use", "loop")) if place else None

    def _use_of(self, epoch: PlainEpoch) -> Use:
        return "look" if epoch.use == "loop" and self._was_left_alone(epoch) else epoch.use

    def _was_left_alone(self, epoch: PlainEpoch) -> bool:
        """Whether the training has gone on since its latest batch: by a step, or by another loop after its only one."""
        since = (other.given - epoch.others_given.get(other, 0) for other in self._clock.iterators)
        return epoch.steps_begun != self._clock.steps_begun or (epoch.given == 1 and max(since, default=0) > 1)
