"""Loops that hash every run of n tokens, with a rolling polynomial hash."""

import numpy as np

from . import kernel

FILTER_SHIFT = 42
"""A hash's bits above this number index a filter, which is small enough to stay in the processor's cache."""

_FACTOR = np.uint64(0x9E3779B97F4A7C15)


@kernel
def hash_ngrams(tokens: np.ndarray, size: int) -> np.ndarray:
    """Returns a uint64 for the run of `size` tokens that starts at each position."""
    hashes = np.empty(max(0, len(tokens) - size + 1), np.uint64)
    value, oldest_factor = np.uint64(0), np.uint64(1)
    for _ in range(size):
        oldest_factor *= _FACTOR
    for place in range(len(tokens)):
        if place >= size:
            value -= np.uint64(tokens[place - size]) * oldest_factor
        value = (value + np.uint64(tokens[place])) * _FACTOR
        if place >= size - 1:
            hashes[place - size + 1] = value
    return hashes


@kernel
def mark_ngrams(
    tokens: np.ndarray, size: int, may_match: np.ndarray, wanted: np.ndarray, is_found: np.ndarray
) -> None:
    """Sets `is_found` for each of the sorted hashes in `wanted` that a run of `size` tokens has."""
    for start in range(0, len(tokens), 1 << 14):
        for value in hash_ngrams(tokens[start : start + (1 << 14) + size - 1], size):
            if may_match[value >> np.uint64(FILTER_SHIFT)]:
                place = np.searchsorted(wanted, value)
                if place < len(wanted) and wanted[place] == value:
                    is_found[place] = True
