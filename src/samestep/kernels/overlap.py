"""Finds the jobs that touch memory which another writes. One launch would let them race; torch takes them in turn."""

from typing import NamedTuple

import numpy as np


class Spans(NamedTuple):
    """An entry for each of some tensors that are not empty."""

    jobs: np.ndarray
    slots: np.ndarray
    sizes: np.ndarray
    """Bytes from the first element to the end of the last."""


class _Sorted:
    """Spans by their first byte. `reach[n]` is the furthest end of the first n."""

    def __init__(self, spans: Spans, addresses: np.ndarray) -> None:
        order = addresses[spans.slots].argsort()
        self.jobs, self.begins = spans.jobs[order], addresses[spans.slots][order]
        self.ends = self.begins + spans.sizes[order]
        self.reach = np.maximum.accumulate(np.concatenate([[0], self.ends]))

    def touched_by(self, spans: Spans, addresses: np.ndarray) -> np.ndarray:
        """The jobs of those `spans` that overlap one of these."""
        begins = addresses[spans.slots]
        return spans.jobs[self.reach[self.begins.searchsorted(begins + spans.sizes)] > begins]

    def touching_each_other(self) -> np.ndarray:
        found = self.begins < self.reach[:-1]
        found[:-1] |= self.ends[:-1] > self.begins[1:]
        return self.jobs[found]


class Overlaps:
    """`jobs` are those that share memory at the given addresses."""

    def __init__(self, written: Spans, read: Spans, addresses: np.ndarray) -> None:
        self._written, self._read, self._written_at = written, read, addresses[written.slots].tobytes()
        self._sorted = _Sorted(written, addresses)
        found = (
            self._sorted.touching_each_other(),
            self._sorted.touched_by(read, addresses),
            _Sorted(read, addresses).touched_by(written, addresses),
        )
        self.jobs = set(np.concatenate(found).tolist())

    def covers(self, addresses: np.ndarray) -> bool:
        """Whether no other job can share memory at these. Gradients move all the time, so this must be quick."""
        if addresses[self._written.slots].tobytes() != self._written_at:
            return False
        return not len(self._sorted.touched_by(self._read, addresses))
