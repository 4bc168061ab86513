"""Whole-word n-gram masking, shared by BERT and T5."""

import numpy as np

from .hashing import derive_key, scramble


def random_states(seed: int, indices: np.ndarray) -> np.ndarray:
    """uint64 [B, 1]: where the random numbers of each sample start."""
    return scramble(derive_key("masking", seed), indices).reshape(-1, 1)


def masking_budgets(probability: float, lengths: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """How many tokens may be masked in samples of these real lengths and target lengths."""
    return np.minimum(probability * targets, np.maximum(1, np.rint(probability * lengths))).astype(np.int64)
