"""The random bits with which release 0.1.0 rounded narrow state.

Today's are cheaper. With the old ones put back, a stored run must go on exactly as it did, and not only to within the
noise of its rounding.
"""

from contextlib import contextmanager
from unittest.mock import patch

from samestep.kernels import cpu, graph, kernel


def released_noises(ops, seed, step, salt):
    key = kernel._hash(kernel._hash(kernel._hash(seed) + step) + salt)
    noise = kernel._hash(ops.ramp(key, (key & 0) + 1))
    while True:
        yield noise
        noise = noise * 0x2C9277B5


def forget_kernels():
    for cached in graph.trace, cpu._library, cpu.trial:
        cached.cache_clear()


@contextmanager
def rounding_as_released():
    forget_kernels()
    try:
        with patch.object(kernel, "_noises", released_noises):
            yield
    finally:
        forget_kernels()
