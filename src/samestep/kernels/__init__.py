"""Rules (the maths), formats (how a number is stored), and the back ends that run one with the other."""

from samestep.kernels.backends import describe

__all__ = ["describe"]
