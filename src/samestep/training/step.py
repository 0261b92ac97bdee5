"""One global batch, as the body of a `steps` loop sees it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from samestep.data.loader import Loader
from samestep.data.share import Place
from samestep.training.machine import StepMachine
from samestep.training.state import BegunStep


@dataclass
class Requests:
    """What the loop's body has asked for, to be done at the end of its step."""

    stop: bool = False
    final: bool = False


class Step:
    """One global batch. Iterating it gives this worker's micro-batches, as often as you like.

    Attributes:
        index: counts steps from 0, across resumes.
        epoch: counts the loader's epochs from 0.
        ends_epoch: whether this is its epoch's last step.
    """

    def __init__(
        self, begun: BegunStep, place: Place, loader: Loader, machine: StepMachine, requests: Requests
    ) -> None:
        self.index = begun.index
        self.epoch = place.epoch
        self.ends_epoch = place.ended
        self._begun, self._loader, self._machine, self._requests = begun, loader, machine, requests
        share = begun.share
        self._records = machine.micro_batches_of(share)
        fillers = (share.micro_batches[:1] or share.filler) * (len(self._records) - len(share.sizes))
        self._batches = share.micro_batches + fillers

    def stop(self, *, final: bool = False) -> None:
        """Ends the loop after this step, on all workers, whichever of them calls it. A checkpoint is saved first.

        A restart goes on from there, unless it is `final`, as for early stopping. Then the run trains no further until
        `epochs` or `max_steps` is raised.
        """
        self._requests.stop = True
        self._requests.final |= final

    def __iter__(self) -> Iterator[Any]:
        batches = self._loader.on_device(self._batches)
        return self._machine.run_pass(self._begun, self._begun.share, self._records, batches)

    def __repr__(self) -> str:
        return f"Step(index={self.index}, epoch={self.epoch}, ends_epoch={self.ends_epoch})"
