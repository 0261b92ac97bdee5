"""Checkpoints that know nothing of workers: written on any number, with any strategy, and loaded on any other."""

from samestep.checkpoint.capture import choose_what_is_saved
from samestep.checkpoint.checkpointer import Checkpointer
from samestep.checkpoint.per_worker import PerWorker
from samestep.checkpoint.restore import load
from samestep.checkpoint.run import Part, Run
from samestep.checkpoint.writer import save

__all__ = ["Checkpointer", "Part", "PerWorker", "Run", "choose_what_is_saved", "load", "save"]
