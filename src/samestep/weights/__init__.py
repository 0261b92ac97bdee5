"""Weights on their way into a model and out of it, without any worker holding more than its share."""
