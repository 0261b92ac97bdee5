"""From the workers' signs of life to words: who is slow, frozen, unreachable or gone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samestep.reporting import listing, workers_named
from samestep.workers.heartbeat import GONE, STOPPED
from samestep.workers.losses import LOST

EXITED = "exited"


class Status(NamedTuple):
    """What a worker's own thread says of it."""

    tick: int = 0
    is_waiting: bool = False
    where: str = ""
    left: str = ""
    """How it is leaving, if it is."""


class Sign(NamedTuple):
    """A worker, as the store shows it."""

    beat: str
    """From its helper process: a state and a count."""
    status: Status


class Seen(NamedTuple):
    """What has been seen of a worker since this one last heard from all."""

    sign: Sign
    out: float = 0.0
    """For how many seconds it has been stopped or silent."""
    mute: float = 0.0
    """For how many its thread has said nothing."""

    def then(self, sign: Sign, seconds: float) -> "Seen":
        is_mute = sign.status == self.sign.status
        is_out = is_mute and (sign.beat == self.sign.beat or sign.beat.startswith(STOPPED))
        return Seen(sign, self.out + seconds if is_out else 0.0, self.mute + seconds if is_mute else 0.0)

    @property
    def has_ended(self) -> bool:
        return bool(self.sign.status.left) or self.sign.beat.startswith(GONE)

    @property
    def has_failed(self) -> bool:
        return self.has_ended and self.sign.status.left != EXITED


def failures(seen: Sequence[Seen], out_after: float) -> dict[int, str]:
    """The workers that have ended by themselves, or been out for that long, each with what is to be said of it."""
    found = {}
    for rank, each in enumerate(seen):
        left = each.sign.status.left
        if each.has_ended and left != LOST:
            found[rank] = left or "killed, or crashed"
        elif each.out >= out_after and not each.has_ended:
            is_stopped = each.sign.beat.startswith(STOPPED)
            found[rank] = "frozen, as by SIGSTOP" if is_stopped else "unreachable, its machine dead, frozen or cut off"
    return found


def slow(seen: Sequence[Seen], mute_after: float) -> dict[int, str]:
    """The workers that are alive and are not waiting, each with where it is."""
    found = {}
    for rank, each in enumerate(seen):
        status = each.sign.status
        if each.mute >= mute_after and not each.has_ended:
            found[rank] = f"slow, in a call that holds the GIL, last seen at {status.where or 'its start'}"
        elif not (status.is_waiting or each.has_ended):
            found[rank] = f"slow, at {status.where or 'its start'}"
    return found


def in_words(conditions: Mapping[int, str]) -> str:
    """As in "worker 1 (frozen); workers 2, 3 (slow)"."""
    ranks = defaultdict(list)
    for rank, condition in sorted(conditions.items()):
        ranks[condition].append(rank)
    return listing(f"{workers_named(each)} ({condition})" for condition, each in ranks.items())
