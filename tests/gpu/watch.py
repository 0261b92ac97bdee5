"""Ways to see whether the host waits for the GPU, and whether streams wait for each other."""

from contextlib import contextmanager

import pytest
import torch

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy():
    """Holds the current stream up for about a tenth of a second, so that work on any other overtakes it."""
    torch.cuda._sleep(200_000_000)


def captured(work):
    """A graph of `work` and what that returned. `work` really runs once, to warm up."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = work()
    return graph, result
