"""The run's checks of itself: when they are due, and how the user is told of what they find."""

import zlib
from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

from samestep.parallel.strategy import Strategy
from samestep.reporting import listing, warn
from samestep.scalars import is_capturing
from samestep.training import replicas
from samestep.training.forward_watch import ForwardWatch

_MOST_NAMED = 20  # tensors in one comparison; a drift soon reaches all of them
_FROZEN = "the set of frozen parameters"


class Checks:
    """Compares the workers that make one update together, which should hold the same."""

    def __init__(
        self,
        strategy: Strategy,
        every: int | None,
        models: Mapping[str, nn.Module],
        optimizers: Mapping[str, Optimizer],
    ) -> None:
        workers, sharding, buffers, bitwise = (
            strategy.peers,
            strategy.sharding,
            strategy.buffers,
            strategy.settings.bitwise,
        )
        self.is_due = False
        """Whether the step under way is one that is checked."""
        self.is_saved = False
        """Whether the run keeps checkpoints."""
        self._workers, self._every, self._bitwise = workers, every, bitwise
        self._sharding, self._buffers, self._models, self._optimizers = sharding, buffers, models, optimizers
        self._watch = ForwardWatch(models, buffers, bitwise, workers.world_size > 1)
        self._steps = 0  # since this process started
        self._told: set[str] = set()

    @property
    def is_on(self) -> bool:
        return self._every is not None

    def begin_step(self, number: int | None) -> None:
        """`number` counts from 1 across resumes, where there is a `steps` loop to count."""
        self._steps += 1
        if self._every is None or is_capturing():
            self.is_due = False
            return
        is_early = self._steps < self._every and self._steps.bit_count() == 1
        self.is_due = is_early or (number or self._steps) % self._every == 0

    def begin_pass(self) -> None:
        if self._workers.world_size > 1 or self._bitwise or self.is_saved:
            self._watch.begin_pass(closely=self.is_due or (self._bitwise and self._steps == 1))

    def end_pass(self, in_lockstep: bool) -> list[str]:
        """What the pass has done that makes the result depend on the workers, for `doubt`."""
        doubts, suspicions = self._watch.end_pass()
        if in_lockstep:  # The model's own collectives may keep its buffers right.
            doubts, suspicions = [], doubts + suspicions
        for suspicion in suspicions:
            self.tell(suspicion)
        return doubts

    def buffers_merged(self) -> None:
        self._watch.merged()

    def stop(self) -> None:
        self._watch.stop()

    def doubt(self, message: str) -> None:
        """Raises if the same bits were promised, and otherwise warns."""
        if self._bitwise:
            raise RuntimeError(message)
        self.tell(message)

    def tell(self, message: str, about: str = "") -> None:
        """Warns, once."""
        if (about or message) not in self._told:
            self._told.add(about or message)
            warn(message)

    def compare_weights(self) -> None:
        """Before owners publish theirs, which would wipe out what the forward passes did to the others' copies."""
        if self.is_due and self._sharding.rows:
            self._compare(replicas.weight_copies(self._sharding))

    def compare_copies(self) -> None:
        """All workers call it together."""
        if self.is_on and self._workers.world_size > 1:
            self._compare(
                replicas.weight_copies(self._sharding)
                | replicas.buffer_copies(self._models, self._buffers.unshared)
                | replicas.state_copies(self._optimizers, self._sharding)
            )

    def frozen(self) -> dict[str, str]:
        """One more setting, which only deserves a warning: a loop may freeze by the micro-batch."""
        pairs = zip(self._sharding.plan.entries, self._sharding.parameters, strict=True)
        names = [entry.name for entry, parameter in pairs if not parameter.requires_grad]
        return {_FROZEN: f"{listing(names, 3)} (#{zlib.crc32(repr(names).encode()):x})" if names else "empty"}

    def compare_settings(self, own: dict[str, str], digests: list[int]) -> None:
        """Raises on all workers if their settings differ. `digests` are all workers' `digest` of theirs."""
        if len(set(digests)) == 1:
            return
        everyone = self._workers.exchange("a comparison of the optimizers' settings", own)
        for key in dict.fromkeys(key for settings in everyone for key in settings):
            values = [settings.get(key, "missing") for settings in everyone]
            if (rank := next((rank for rank, value in enumerate(values) if value != values[0]), None)) is None:
                continue
            difference = (
                f"the workers disagree on {key}: it is {values[0]} on worker 0 and {values[rank]} on worker {rank}"
            )
            if key != _FROZEN:
                raise RuntimeError(
                    f"{difference}. Set it from values that all share: give a scheduler such as ReduceLROnPlateau "
                    "engine.step's result.loss or engine.mean(value), and step it on every worker"
                )
            self.tell(f"{difference}, so some samples give them no gradient: freeze alike on all workers", about=key)

    def _compare(self, copies: Mapping[str, replicas.Copy]) -> None:
        differences = replicas.compare(self._workers, copies)
        if differences and self._bitwise:
            more = f" {len(differences) - 1} more differ too." if len(differences) > 1 else ""
            raise RuntimeError(f"{differences[0].describe(copies)}{more} Nothing of this was saved")
        for each in differences:
            if each.can_be_copied:
                replicas.repair(self._workers, copies[each.name], each.source)
        new = [each for each in differences if each.name not in self._told]
        for each in new[:_MOST_NAMED]:
            self.tell(f"{each.describe(copies)} {_remedy(each)}", about=each.name)
        if rest := [each.name for each in new[_MOST_NAMED:]]:
            self._told.update(rest)
            warn(f"{listing(rest)} differed between the workers too, and were treated alike")


def digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _remedy(difference: replicas.Difference) -> str:
    if not difference.can_be_copied:
        return "Its shape differs too, so it was left as it is."
    if difference.has_majority:
        return "All now have the majority's value, which does not undo earlier steps."
    return "With no majority, all now have the main worker's value, which may be the wrong one."
