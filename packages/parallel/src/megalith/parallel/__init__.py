"""Parallel training for any nn.Module, on PyTorch's distributed engine."""
