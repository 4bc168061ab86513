"""Random numbers that are a function of their arguments, the same in every process and release."""

import hashlib
import math

import numpy as np


def derive_key(*parts: int | str) -> np.uint64:
    """Returns a 64-bit key for these parts, which is unrelated to that of any other parts."""
    return np.uint64(int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8]))


def scramble(key: np.uint64, numbers: np.ndarray) -> np.ndarray:
    """Returns a random-looking uint64 for each number, by MurmurHash3's finaliser."""
    x = numbers.astype(np.uint64) + key
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        x = (x ^ (x >> np.uint64(33))) * np.uint64(factor)
    return x ^ (x >> np.uint64(33))


def shuffled(places: np.ndarray, length: int, key: np.uint64) -> np.ndarray:
    """Returns the entries at `places` of a random permutation of range(length), without building it.

    A Feistel network permutes a rectangle just larger than `length`. Results beyond the end go
    through it again until they fall inside, which keeps the map one to one.
    """
    side = math.isqrt(length - 1) + 1
    height, width = np.uint64(side), np.uint64(-(-length // side))
    round_keys = scramble(key, np.arange(12)).reshape(-1, 2)
    result = places.astype(np.uint64)
    pending = np.ones(len(result), dtype=bool)
    while pending.any():
        row, column = np.divmod(result[pending], width)
        for row_key, column_key in round_keys:
            row = (row + scramble(row_key, column) % height) % height
            column = (column + scramble(column_key, row) % width) % width
        result[pending] = row * width + column
        pending = result >= length
    return result.astype(np.int64)
