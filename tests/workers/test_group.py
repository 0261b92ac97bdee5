import tempfile

import pytest
import torch.distributed as dist

from samestep.workers import Workers
from samestep.workers.channel import Channel


def exchange(timeout, temporary_directory=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", temporary_directory)
        workers = Workers.join("cpu", timeout=timeout)
    sizes = (1, Channel.LONGEST, Channel.LONGEST + 1)
    rows = [workers.all_gather_bytes(bytes([workers.rank]) * size) for size in sizes]
    assert rows == [[bytes([rank]) * size for rank in range(3)] for size in sizes]
    assert workers.all_gather_object("x" * workers.rank) == ["", "x", "xx"]
    return workers._channel is not None


def test_messages_arrive_by_the_local_channel_and_by_gloo_where_there_can_be_none(pool, tmp_path):
    assert pool(3, exchange, 61) == [True] * 3
    assert pool(3, exchange, 62, str(tmp_path / "missing")) == [False] * 3


def go_astray(timeout):
    workers = Workers.join("cpu", timeout=timeout)
    with pytest.raises(RuntimeError, match="lost the others") as raised:
        workers.all_gather_numbers([1.0] * (2 if workers.rank == 2 else 1))
    return str(raised.value)


def test_workers_at_different_calls_all_get_an_error(pool):
    assert "worker 2 is at another engine call" in pool(3, go_astray, 63)[0]


def wait_in_vain():
    workers = Workers.join("cpu", timeout=3)
    if workers.is_main:
        with pytest.raises(RuntimeError, match="timed out"):
            workers.barrier()
    dist.barrier()


def test_the_timeout_ends_a_wait_for_a_worker_that_never_comes(pool):
    pool(3, wait_in_vain)
