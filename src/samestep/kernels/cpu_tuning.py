"""Finds the way through memory that suits this machine, by timing slices of a run's first real steps.

A tuning is two arguments of a compiled kernel. It changes neither what is stored nor the order of any sum, so trying
one costs no compilation and no extra step.
"""

import random
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samestep.kernels import cpu_compiler


class Tuning(NamedTuple):
    together: int
    """Places of a chunk that are worked on in rotation. Some cores get more bandwidth from more streams, some less."""
    prefetch: int
    """How many elements ahead to ask for. The hardware's own prefetcher stops at the end of each page."""


TUNINGS = (*(Tuning(together, prefetch) for together in (1, 2, 3) for prefetch in (256, 1024)), Tuning(1, 0))
DEFAULT = TUNINGS[0]
ROUNDS = 40
"""How often each is timed."""

forced: Tuning | None = None
"""Benchmarks and tests set this to run every kernel in one way."""


def fastest(times: Mapping[Tuning, Sequence[float]]) -> Tuning:
    """The winner, given each one's time in every round. A machine's speed drifts, so only a round's ratios count."""
    typical = [statistics.median(round) for round in zip(*times.values(), strict=False)]

    def score(tuning: Tuning) -> float:
        ratios = sorted(time / usual for time, usual in zip(times[tuning], typical, strict=False))
        # The mean of the middle half leaves out slices that were interrupted.
        return statistics.fmean(ratios[len(ratios) // 4 : len(ratios) - len(ratios) // 4])

    return min(times, key=score)


class Trial:
    """The search for one kernel on one number of threads. Its verdict is kept on disk, beside the kernel."""

    def __init__(self, source: str, threads: int) -> None:
        self._key = source, threads, TUNINGS
        known = {repr(tuning).encode(): tuning for tuning in TUNINGS}
        self.verdict = known.get(cpu_compiler.recall(self._key) or b"")
        self.warm = False
        """Whether the kernel has run once. A first step mostly times the system handing out the state's pages."""
        self._times: dict[Tuning, list[float]] = {tuning: [] for tuning in TUNINGS}
        # In a fixed order, a tuning could keep falling on the same kind of layer.
        self._random = random.Random(0)

    def next(self) -> Tuning:
        """The verdict, or else one of those that have been timed least."""
        return self.verdict or min(TUNINGS, key=lambda tuning: (len(self._times[tuning]), self._random.random()))

    def record(self, tuning: Tuning, seconds_per_element: float) -> None:
        if self.verdict is None:
            self._times[tuning].append(seconds_per_element)
            if min(map(len, self._times.values())) >= ROUNDS:
                self.verdict = fastest(self._times)
                cpu_compiler.keep(self._key, repr(self.verdict).encode())
