"""One global batch, as the body of a `steps` loop sees it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any

from samestep.checkpoint.run import together
from samestep.data.share import Place, Share
from samestep.training.machine import StepMachine
from samestep.training.state import BegunStep


@dataclass
class Requests:
    """What the loop's body has asked for, to be done at the end of its step."""

    stop: bool = False
    final: bool = False
    save: bool = False
    can_save: bool = False


class Batch:
    """A global batch that is cut into micro-batches. Each iteration is a pass over this worker's."""

    def __init__(
        self, begun: BegunStep, share: Share, deliver: Callable[[list[Any]], Iterator[Any]], machine: StepMachine
    ) -> None:
        """`deliver` brings micro-batches to where the script wants them."""
        self.begun, self.share, self.records = begun, share, machine.micro_batches_of(share)
        self._deliver, self._machine = deliver, machine

    def data(self) -> Iterator[Any]:
        """What the script gets for each of `records`."""
        share = self.share
        fillers = (share.micro_batches[:1] or share.filler) * (len(self.records) - len(share.sizes))
        return self._deliver(share.micro_batches + fillers)

    def __iter__(self) -> Iterator[Any]:
        return self._machine.run_pass(self.begun, self.share, self.records, self.data())

    def total(self, count: Callable[[Any], Any]) -> Any:
        """As `Step.total`, over this batch."""
        machine, call = self._machine, "step.total"

        def own_counts() -> dict[int, Any]:
            pairs = zip(self.records, self.data(), strict=True)
            real = ((record, data) for record, data in pairs if not record.is_filler)
            return {record.place: _as_numbers(count(data)) for record, data in machine.preview(self.begun, real)}

        machine.allow("total")
        everyone = machine.peers.exchange(call, together(machine.peers, call, own_counts))
        by_place = {place: value for own in everyone for place, value in own.items()}
        return reduce(_added, (by_place[place] for place in sorted(by_place))) if by_place else 0


def _as_numbers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_numbers(each) for key, each in value.items()}
    number = value.item() if hasattr(value, "shape") and not any(side != 1 for side in value.shape) else value
    if not isinstance(number, Real):
        given = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise ValueError(f"step.total's function must return a number or a dict of them, and gave {given}: sum it")
    return number


def _added(left: Any, right: Any) -> Any:
    if isinstance(left, dict) != isinstance(right, dict):
        raise ValueError("step.total's function must return a number for every micro-batch, or a dict for every one")
    if not isinstance(left, dict):
        return left + right
    return left | {key: _added(left[key], each) if key in left else each for key, each in right.items()}


class Step:
    """One global batch. Iterating it gives this worker's micro-batches, as often as you like.

    Attributes:
        index: counts steps from 0, across resumes.
        epoch: counts the loader's epochs from 0.
        ends_epoch: whether this is its epoch's last step.
    """

    def __init__(
        self, begun: BegunStep, place: Place, own: Batch | None, machine: StepMachine, requests: Requests
    ) -> None:
        self.index = begun.index
        self.epoch = place.epoch
        self.ends_epoch = place.ended
        self._begun, self._own, self._machine, self._requests = begun, own, machine, requests

    def stop(self, *, final: bool = False) -> None:
        """Ends the loop after this step, on all workers, whichever of them calls it. A checkpoint is saved first.

        A restart goes on from there, unless it is `final`, as for early stopping. Then the run trains no further until
        `epochs` or `max_steps` is raised.
        """
        self._requests.stop = True
        self._requests.final |= final

    def save(self) -> None:
        """Saves a checkpoint at the end of this step, in the background, whichever worker calls it."""
        if not self._requests.can_save:
            raise RuntimeError("step.save needs a directory: call engine.checkpoint before engine.steps")
        self._requests.save = True

    def over(self, batch: Any, micro_batch_size: int | None = None) -> Batch:
        """This worker's micro-batches of a global batch that all workers hold, cut, seeded and weighed as a loader's.

        Iterate the result as you would the step, ask for its `total`, or pass it to `backward_global`. A step may have
        several, with an `engine.step` after each.

        Args:
            batch: a tensor, an array or a list, or a tuple or dict of them. It stays on its device.
            micro_batch_size: the most samples in one forward pass. By default, a worker's whole share.
        """
        return Batch(self._begun, self._machine.cut(self._begun, batch, micro_batch_size), iter, self._machine)

    def total(self, count: Callable[[Any], Any]) -> Any:
        """The sum of `count(micro_batch)` over the whole global batch: a number, or a dict of them.

        All workers call it, outside the micro-batch loop. `count` draws the random numbers of the next pass.
        """
        return self._batch().total(count)

    def _batch(self) -> Batch:
        if self._own is None:
            raise RuntimeError(
                "this step has no batch of its own, since engine.steps was given no loader: use step.over(batch) in "
                "its place"
            )
        return self._own

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batch())

    def __repr__(self) -> str:
        return f"Step(index={self.index}, epoch={self.epoch}, ends_epoch={self.ends_epoch})"


def batch_of(step: Any) -> Batch:
    """What a step, or the result of `step.over`, iterates."""
    if isinstance(step, Batch):
        return step
    if not hasattr(step, "_batch"):
        raise TypeError(f"backward_global needs the step, or step.over(batch), and got a {type(step).__name__}")
    return step._batch()
