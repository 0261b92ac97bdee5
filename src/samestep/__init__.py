"""The same training step on one worker or many and across a crash."""

from samestep.workers.launch import launch

__all__ = ["launch"]
