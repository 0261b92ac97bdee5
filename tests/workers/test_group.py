import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from samestep.workers import Workers
from samestep.workers.messages import FRAME_BYTES, threads_that_take_turns
from tests import recorder


def exchange():
    workers = Workers.join("cpu", timeout=60)
    for size in (0, *range(FRAME_BYTES - 36, FRAME_BYTES - 26), 50_000):
        expected = [bytes([rank]) * (size if rank == 1 else rank) for rank in range(3)]
        assert workers.exchange("test", expected[workers.rank]) == expected
    return workers.broadcast("test", f"from {workers.rank}", source=2)


def test_short_and_long_messages_arrive_whole(pool):
    assert pool(3, exchange) == ["from 2"] * 3


def go_astray():
    workers = Workers.join("cpu", timeout=60)
    with pytest.raises(RuntimeError) as raised:
        workers.exchange("one call", bytes(5000)) if workers.rank == 2 else workers.barrier("another")
    return str(raised.value)


def test_workers_at_different_calls_all_get_an_error_that_names_both(pool):
    for message in pool(3, go_astray):
        assert "workers 0, 1 at another; worker 2 at one call" in message


def wait_in_vain():
    workers = Workers.join("cpu", timeout=3)
    if workers.is_main:
        with pytest.raises(RuntimeError, match="Timed out"):
            workers.barrier("test")
    dist.barrier()
    recorder.kept.clear()  # The workers were out of step on purpose.


def test_the_timeout_ends_a_wait_for_a_worker_that_never_comes(pool):
    pool(3, wait_in_vain)
    pool.world_size = None  # The next test gets new groups.


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the policy")
def test_only_threads_that_start_in_the_block_take_turns():
    def policies():
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        with threads_that_take_turns(), ThreadPoolExecutor() as inner:
            started = inner.submit(os.sched_getscheduler, 0).result()
        return started, os.sched_getscheduler(0)

    with ThreadPoolExecutor() as outer:
        assert outer.submit(policies).result() == (os.SCHED_BATCH, os.SCHED_OTHER)
