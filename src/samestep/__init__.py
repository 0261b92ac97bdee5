"""The same training step on one worker or many and across a crash, with optimizers at memory speed."""

from samestep import optim
from samestep.checkpoint import PerWorker
from samestep.engine import Engine
from samestep.record.files import read_record
from samestep.training.ema import EMA
from samestep.training.result import StepResult
from samestep.training.step import Step
from samestep.version import __version__ as __version__
from samestep.workers.launch import launch

__all__ = ["EMA", "Engine", "PerWorker", "Step", "StepResult", "launch", "optim", "read_record"]
