"""The ways out of a steps loop: `stop`, and a `break` that must lose neither an error nor a signal."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from samestep.checkpoint import writer
from tests.runs import prepare


def until_step_two(directory, final=True, **limits):
    engine, _, _, loader = prepare()
    engine.checkpoint(directory)
    indices = []
    for step in engine.steps(loader, progress=False, **limits):
        indices.append(step.index)
        if step.index == 2 and engine.rank == engine.world_size - 1:
            step.stop(final=final)
    return indices


@pytest.mark.filterwarnings("error")
def test_after_a_final_stop_a_restart_trains_no_further_until_a_limit_is_raised(pool, tmp_path):
    assert pool(3, until_step_two, tmp_path, max_steps=5, epochs=9) == [[0, 1, 2]] * 3
    assert until_step_two(tmp_path, max_steps=5, epochs=9) == until_step_two(tmp_path, max_steps=4, epochs=9) == []
    assert until_step_two(tmp_path, max_steps=6, epochs=9) == [3, 4, 5]


def test_a_final_stop_also_ends_a_loop_over_epochs():
    engine, _, _, loader = prepare()
    indices = []
    for step in itertools.chain.from_iterable(engine.steps(loader, progress=False) for _ in range(4)):
        indices.append(step.index)
        if step.index == 4:
            step.stop(final=True)
    assert indices == [0, 1, 2, 3, 4]


def no_space(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


def break_after_a_failed_write(directory):
    engine, _, _, loader = prepare()
    engine.checkpoint(directory, every=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "write_slices", no_space)
        for step in engine.steps(loader, progress=False):
            if step.index == 1:
                break
    return engine


def test_a_write_that_fails_just_before_a_break_is_shown_and_raised_by_the_next_call(tmp_path, capsys):
    engine = break_after_a_failed_write(tmp_path / "run")
    assert "No space left" in capsys.readouterr().err
    with pytest.raises(OSError, match="No space left"):
        engine.save(tmp_path / "other")


def test_with_no_further_call_it_fails_the_process(tmp_path):
    code = f"from tests.training.test_leaving import *; break_after_a_failed_write({str(tmp_path)!r})"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 1
    assert "No space left" in done.stderr
    assert "Exception ignored" not in done.stderr


@pytest.mark.parametrize("kept", [False, True])
def test_ctrl_c_just_before_a_break_still_interrupts(tmp_path, kept):
    engine, _, _, loader = prepare()
    engine.checkpoint(tmp_path)
    held = [engine.steps(loader, progress=False)]
    with pytest.raises(KeyboardInterrupt):
        for _ in held[0] if kept else held.pop():
            os.kill(os.getpid(), signal.SIGINT)
            break
        time.sleep(0)


def test_an_iterator_that_is_kept_gives_signals_back_at_a_break_and_can_go_on(tmp_path):
    engine, _, _, loader = prepare()
    engine.checkpoint(tmp_path)
    before = signal.getsignal(signal.SIGTERM)
    steps = engine.steps(loader, max_steps=9, progress=False)
    for expected in range(3):
        for step in steps:
            assert step.index == expected
            assert signal.getsignal(signal.SIGTERM) is not before
            break
        assert signal.getsignal(signal.SIGTERM) is before
    assert [step.index for step in engine.steps(loader, max_steps=4, progress=False)] == [2, 3]
    assert list(steps) == []
