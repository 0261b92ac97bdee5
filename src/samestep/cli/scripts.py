"""Runs a user's script, unmodified, with a subclass of `Engine` in the real one's place."""

import argparse
import inspect
import multiprocessing
import os
import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import samestep
from samestep.workers import Workers

# Rounding to 16 or 8 bits turns a change in the last bit of a sum into one that is thousands of times larger.
TOLERANCE_FP32, TOLERANCE_NARROW = 1e-3, 1e-1


class ScriptError(Exception):
    """The script could not be put to the test."""


class EnoughSteps(BaseException):
    """Ends the script, past any `except Exception` in it."""


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT", help="a Python file that trains with samestep.Engine")
    parser.add_argument("args", metavar="ARGS", nargs=argparse.REMAINDER, help="the script's own arguments")


def check_script(path: str) -> None:
    if not Path(path).is_file():
        raise ScriptError(f"{path} is not a file")


def rounds_coarsely(precision: str, optimizers: Iterable[torch.optim.Optimizer]) -> bool:
    """Whether such a run needs `TOLERANCE_NARROW`."""
    groups = (group for each in optimizers for group in each.param_groups)
    return precision != "fp32" or any(group.get("state_dtype", torch.float32) != torch.float32 for group in groups)


def set_threads(threads: int) -> None:
    """Their number decides the order of addition."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


def run_with(engine: type, command: list[str], log: Path) -> None:
    """Runs the script in this worker as `python` would, with its output in `log`."""
    with log.open("wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    # Being spawned has made that this process's way to start loader processes too.
    multiprocessing.set_start_method(None, force=True)
    for module in (samestep, inspect.getmodule(samestep.Engine)):
        vars(module)["Engine"] = engine
    vars(samestep)["launch"] = _launch_here
    sys.argv = list(command)
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    try:
        runpy.run_path(command[0], run_name="__main__")
    except EnoughSteps:
        pass
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"the script exited with {stop.code!r}") from stop


def _launch_here(fn: Callable[..., Any], *args: Any, **options: Any) -> list[Any]:
    """Stands in for `samestep.launch`: the workers exist already, and each is running the script."""
    return Workers.join().exchange("the end of samestep.launch", fn(*args))
