"""The states of a step, and which engine calls are legal in which."""

from dataclasses import dataclass, field
from enum import Enum, auto

from samestep.data.share import MicroBatch, Share
from samestep.parallel.gradients import Turn
from samestep.training.logbook import Logbook


class Position(Enum):
    """Where the script is."""

    OUTSIDE = auto()  # in no `steps` loop
    IN_STEP = auto()  # in the body of one, between passes
    IN_MICRO_BATCH = auto()  # in a pass, which is a loop over the step


class Holding(Enum):
    """What has become of the gradients since the last update."""

    NOTHING = auto()
    SUMS = auto()  # this worker's own, weighted and scaled
    REDUCED = auto()  # the mean over the global batch, after `unscale`
    SPOILED = auto()  # a backward pass broke off, or the script edited the sums
    HALF_APPLIED = auto()  # an update inside the backward pass broke off


SPOILED = (
    "an earlier error has left part of a backward pass in this step's gradients, where it would count twice or not at "
    "all: call engine.discard() on all workers, and run the step's micro-batches again"
)
_UNINDENT = "engine.{call} belongs after `for batch in step`, not inside it: unindent it"
_HALF_APPLIED = (
    "engine.{call} cannot go on from an update that broke off inside its backward pass, which has changed only some "
    "of the weights: start again from a checkpoint"
)
_NO_MORE_GRADIENTS: dict[Position | Holding, str] = {
    Holding.REDUCED: "engine.{call} came after engine.unscale: call engine.step or engine.discard first",
    Holding.SPOILED: SPOILED,
    Holding.HALF_APPLIED: _HALF_APPLIED,
}
_REFUSALS: dict[str, dict[Position | Holding, str]] = {
    "backward": _NO_MORE_GRADIENTS,
    "unscale": {Position.IN_MICRO_BATCH: _UNINDENT, Holding.HALF_APPLIED: _HALF_APPLIED},
    "step": {Position.IN_MICRO_BATCH: _UNINDENT, Holding.HALF_APPLIED: _HALF_APPLIED},
    "discard": {Position.IN_MICRO_BATCH: _UNINDENT, Holding.HALF_APPLIED: _HALF_APPLIED},
    "backward_global": {
        Position.IN_MICRO_BATCH: "engine.backward_global makes the passes itself: call it outside `for batch in step`",
        **_NO_MORE_GRADIENTS,
    },
    "over": {Position.IN_MICRO_BATCH: "step.over cuts a whole batch: call it outside any loop over micro-batches"},
    "total": {Position.IN_MICRO_BATCH: "step.total needs all workers: call it before the loop over micro-batches"},
    "evaluate": {Position.IN_MICRO_BATCH: _UNINDENT},
    "save": {Holding.HALF_APPLIED: _HALF_APPLIED},
    "export": {Holding.HALF_APPLIED: _HALF_APPLIED},
    "steps": {Holding.HALF_APPLIED: _HALF_APPLIED},
    "load": {},
    "checkpoint": {},
}


@dataclass(eq=False)
class BegunStep:
    """A step whose body is running."""

    index: int
    share: Share
    """The loader's."""
    latest: Share
    """That of the latest pass."""
    samples: int
    """In the loader's batch and in those of `over`."""
    micro_batches: int
    """Of those batches, on all workers."""
    passes: int = 0
    passes_at_update: int = 0
    held: list[int] = field(default_factory=list)
    """A checksum of each batch that `over` was given."""
    logbook: Logbook = field(default_factory=Logbook)


@dataclass(eq=False)
class Pass:
    """One loop over a global batch's micro-batches."""

    step: BegunStep
    number: int
    """In its step. With a micro-batch's place, it seeds."""
    turn: Turn
    """That of its first backward pass."""
    has_gradients: bool = False


@dataclass
class StepState:
    """All that is known of the step under way. Only `StepMachine` changes it."""

    step: BegunStep | None = None
    current: Pass | None = None
    micro_batch: MicroBatch | None = None
    is_replay: bool = False
    """Whether `backward_global` is visiting it for the second time."""
    turn: Turn = field(default_factory=Turn)
    """That of the micro-batch's next backward pass."""
    plain: MicroBatch | None = None
    """Set inside a plain loop over a loader, until the training moves on."""
    plain_unit: float = 1.0
    holding: Holding = Holding.NOTHING
    only_in_steps: str = ""
    """The setting, if any, that rules out training anywhere but in `steps`."""
    applied: list[str] = field(default_factory=list)
    """The moving averages that stand in for their models' weights."""

    @property
    def position(self) -> Position:
        if self.step is None:
            return Position.OUTSIDE
        return Position.IN_STEP if self.current is None else Position.IN_MICRO_BATCH

    @property
    def batch(self) -> MicroBatch | None:
        """The one that the script is working on."""
        return self.plain or self.micro_batch

    def allow(self, call: str) -> None:
        """Raises unless `engine.<call>` is legal now."""
        if self.applied and call not in ("evaluate", "export", "over", "total"):
            raise RuntimeError(
                f"engine.{call} cannot run inside applied(), where the moving average {self.applied[-1]!r} stands in "
                "for the weights: end that `with` block first. To write the average to a file, use engine.export"
            )
        for condition in (self.holding, self.position):
            if (refusal := _REFUSALS[call].get(condition)) is not None:
                raise RuntimeError(refusal.format(call=call))
        if self.only_in_steps and self.step is None and call in ("backward", "unscale", "step"):
            raise RuntimeError(
                f"with {self.only_in_steps}, train inside `for step in engine.steps(loader): for batch in step: ...`"
            )

    def fingerprint_for(self, call: str) -> int:
        """For a collective about the current batch, once it is known that all workers will call it."""
        if self.plain is not None:
            return self.plain.share.fingerprint
        if self.micro_batch is not None and len(set(self.micro_batch.share.counts)) > 1:
            raise RuntimeError(
                f"engine.{call} needs all workers, but they have {self.micro_batch.share.counts} micro-batches in "
                "this step: add up inside the micro-batch loop, and call it once after it"
            )
        return 0
