"""Who this process is among the workers, and how it talks to the others."""

from samestep.workers.group import Workers

__all__ = ["Workers"]
