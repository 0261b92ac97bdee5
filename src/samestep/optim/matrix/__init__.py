"""The matrix work of Shampoo and Muon, and how workers share it."""

from samestep.optim.matrix.optimizer import ELEMENT_COST, MatrixOptimizer, wide_dtype

__all__ = ["ELEMENT_COST", "MatrixOptimizer", "wide_dtype"]
