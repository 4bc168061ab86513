"""Finds the repeats in a stream of hashes that is too long for memory."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

_HASHES_AT_ONCE = 1 << 20


class Repeats:
    """Knows for each hash of a stream whether an earlier one equals it.

    `batches` are uint64 [hashes, words], with `count` hashes in all. It keeps one bit for each hash. To find them, it
    sorts about a million at a time, and meanwhile keeps the others in temporary files in `folder`.
    """

    def __init__(self, batches: Iterable[np.ndarray], count: int, folder: Path | None = None) -> None:
        self._bits = np.zeros(-(-count // 8), np.uint8)
        self.total = 0
        """The number of repeats."""
        with tempfile.TemporaryDirectory(".partial", ".hashes.", folder) as scratch:
            buckets = [Path(scratch, str(number)) for number in range(-(-count // _HASHES_AT_ONCE))]
            width = 0
            for rows in _numbered(batches):
                # Removing repeats here keeps a bucket small even if one text stands a billion times.
                rows, width = self._keep_firsts(rows), rows.shape[1]
                # The rows are sorted, so each bucket's are consecutive.
                bounds = np.searchsorted(rows[:, 0] >> 32, np.arange(1, len(buckets)) * 2**32 // len(buckets))
                for bucket, share in zip(buckets, np.split(rows, bounds), strict=True):
                    with bucket.open("ab") as file:
                        share.tofile(file)
            for bucket in buckets if len(buckets) > 1 else ():
                self._keep_firsts(np.fromfile(bucket, np.uint64).reshape(-1, width))

    def among(self, start: int, stop: int) -> np.ndarray:
        """Returns for each hash from `start` to `stop` whether it is a repeat."""
        bits = np.unpackbits(self._bits[start // 8 : -(-stop // 8)], bitorder="little")
        return bits[start % 8 :][: stop - start].astype(bool)

    def _keep_firsts(self, rows: np.ndarray) -> np.ndarray:
        """Marks the repeats among rows of a hash and its position, and returns the other rows, sorted by hash.

        Of two rows with the same hash, the one with the lower position must come first.
        """
        rows = rows[np.lexsort(rows[:, -2::-1].T)]
        is_repeat = np.append(False, (rows[1:, :-1] == rows[:-1, :-1]).all(1))[: len(rows)]
        positions = rows[is_repeat, -1].astype(np.int64)
        np.bitwise_or.at(self._bits, positions >> 3, (1 << (positions & 7)).astype(np.uint8))
        self.total += len(positions)
        return rows[~is_repeat]


def _numbered(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the hashes in groups of about `_HASHES_AT_ONCE`, with each one's position as a last column."""
    held: list[np.ndarray] = []
    position = held_from = 0
    for batch in batches:
        held.append(np.column_stack([batch, np.arange(position, position + len(batch), dtype=np.uint64)]))
        position += len(batch)
        if position - held_from >= _HASHES_AT_ONCE:
            yield np.concatenate(held)
            held, held_from = [], position
    if position > held_from:
        yield np.concatenate(held)
