"""Tells whether the user's sampler or stream shuffles with the global generators, which the engine seeds."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class Draws:
    happened = False

    @contextmanager
    def watched(self, active: bool = True) -> Iterator[None]:
        """Sets `happened` if the block draws."""
        before = _states() if active else None
        yield
        self.happened |= active and _states() != before


def _states() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest, torch.get_rng_state().numpy().tobytes()
