"""The two messages of a step, and what each worker checks in them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from samestep.parallel.gradients import Tally
from samestep.training.checks import Checks, digest
from samestep.training.ledger import Terms
from samestep.training.optimizers import Prepared
from samestep.training.state import Holding
from samestep.workers import Workers
from samestep.workers.metrics import check_same_data

_SAME_WORK = (
    "all workers computed the same gradient, so they train on the same samples, and the result is not that of a batch "
    "spread over them. The engine seeds all alike: draw the whole batch on every worker, and cut it with "
    "`for step in engine.steps(max_steps=...): for own in step.over(batch): ...`"
)
_OTHER_BATCHES = (
    "the workers gave step.over different batches, so samples would be lost or repeated: give it the whole batch on "
    "every worker, drawn from the global generators inside the step, or put together with engine.gather"
)
_UNEQUAL_PASSES = (
    "the workers have iterated this step unequally often, and each pass draws other random numbers: iterate it on all "
    "workers or on none"
)


class Report(NamedTuple):
    """What a worker tells the others before an update."""

    terms: Terms
    tally: Tally
    data: int  # the fingerprint of the loader's batch
    passes: int
    work: int | None  # a fingerprint of its gradients
    error: str
    put_off: Tally | None  # what a backward pass that is yet to run will add
    order: list[int]  # of that pass's gradients; only from the main worker


class Ending(NamedTuple):
    """What a worker tells the others at the end of a step."""

    holding: Holding
    unmerged_passes: int
    news: Any  # for the loop


class _Claims(NamedTuple):
    """What a worker has noted since its last message, which rides along with the next."""

    settings: int  # a digest
    batches: list[int]
    doubts: set[str]


class Agreement:
    """Sends a step's messages. Whatever is wrong in them is raised, or warned of, on all workers together."""

    def __init__(self, workers: Workers, peers: Workers, checks: Checks) -> None:
        self._workers, self._peers, self._checks = workers, peers, checks
        self.forget()

    def note_settings(self, prepared: Iterable[Prepared], clip_norm: float | None) -> None:
        if self._peers.world_size > 1:
            self._settings |= self._settings_of(prepared, clip_norm, read_devices=self._checks.is_due)

    def note_batch(self, fingerprint: int) -> None:
        self._batches.append(fingerprint)

    def note_doubts(self, doubts: Iterable[str]) -> None:
        self._doubts.update(doubts)

    def forget(self) -> None:
        self._settings: dict[str, str] = {}
        self._batches: list[int] = []
        self._doubts: set[str] = set()

    def before_update(self, call: str, own: Report) -> list[Report]:
        settings = self._settings
        everyone, claims = self._exchange(self._peers, f"engine.{call}", own)
        for rank, each in enumerate(everyone):
            if each.error:
                raise RuntimeError(each.error + (f" (on worker {rank})" if len(everyone) > 1 else ""))
        self._check(claims, settings)
        if len(everyone) > 1:
            check_same_data([each.data for each in everyone])
            if own.work and all(each.work == own.work for each in everyone):
                self._checks.tell(_SAME_WORK)
            if any(each.passes != own.passes for each in everyone):
                self._checks.doubt(_UNEQUAL_PASSES)
        return everyone

    def at_end(self, own: Ending) -> list[Ending]:
        settings = self._settings
        everyone, claims = self._exchange(self._workers, "the end of a step", own)
        self._check(claims if self._peers is self._workers else [claims[self._workers.rank]], settings)
        return everyone

    def compare_workers(self, prepared: Iterable[Prepared]) -> None:
        """Checks that the workers hold the same, and repairs or raises where they do not."""
        self._checks.compare_copies()
        if self._peers.world_size > 1 and self._checks.is_on:
            settings = self._settings_of(prepared, None, read_devices=True)
            self._checks.compare_settings(settings, self._peers.exchange("a comparison of settings", digest(settings)))

    def _exchange(self, workers: Workers, call: str, own: Any) -> tuple[list[Any], list[_Claims]]:
        claims = _Claims(digest(self._settings) if self._settings else 0, self._batches, self._doubts)
        self.forget()
        everyone = workers.exchange(call, (own, claims))
        return [each for each, _ in everyone], [each for _, each in everyone]

    def _check(self, claims: Sequence[_Claims], settings: dict[str, str]) -> None:
        if any(each.batches != claims[0].batches for each in claims):
            raise RuntimeError(_OTHER_BATCHES)
        self._checks.compare_settings(settings, [each.settings for each in claims])
        for doubt in sorted({doubt for each in claims for doubt in each.doubts}):
            self._checks.doubt(doubt)

    def _settings_of(self, prepared: Iterable[Prepared], clip_norm: float | None, read_devices: bool) -> dict[str, str]:
        each_optimizer = {each.name: each.settings(read_devices) for each in prepared}
        settings = {"the optimizers to step": ", ".join(each_optimizer), "clip_norm": str(clip_norm)}
        for own in each_optimizer.values():
            settings |= own
        return settings | self._checks.frozen()
