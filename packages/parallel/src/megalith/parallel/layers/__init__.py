"""Tensor, sequence, context and expert parallelism: the layers, and the plan that applies them to a model."""
