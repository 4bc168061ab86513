"""Compares the documents of indexed datasets by hashes of their tokens."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from megalith.indexed_data.duplicates.repeats import Repeats
from megalith.indexed_data.indexed.cache import cached
from megalith.indexed_data.indexed.dataset import IndexedDataset
from megalith.indexed_data.indexed.hashes_file import hash_documents, hashes_path, read_hashes
from megalith.indexed_data.paths import StrPath

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE, _HASHES_AT_ONCE = 1 << 22, 1 << 20
_TOKENS_WORTH_A_NOTICE = 1 << 31


class Documents(NamedTuple):
    """A range of a dataset's documents. With `by_sequence`, each of its sequences counts as one."""

    dataset: IndexedDataset
    numbers: range
    by_sequence: bool = False

    def bounds(self, start: int, stop: int) -> np.ndarray:
        """Returns the token at which each document from `start` to `stop` begins, and then the end of the last."""
        dataset = self.dataset
        sequences = (
            np.arange(start, stop + 1) if self.by_sequence else dataset.document_index[start : stop + 1]
        )
        inside = sequences.searchsorted(len(dataset))
        ends = np.full(len(sequences) - inside, dataset.num_tokens)
        return np.append(dataset.starts(sequences[:inside]), ends)

    def hashes(self) -> Iterator[np.ndarray]:
        """Yields the documents' hashes in batches. It reads the tokens only if `preprocess` has stored none."""
        dataset, start, stop = self.dataset, self.numbers.start, self.numbers.stop
        count = len(dataset) if self.by_sequence else dataset.num_documents
        file = (
            dataset.files.local_copy(hashes_path(dataset.prefix)) if count == dataset.num_documents else None
        )
        stored = read_hashes(file, dataset.files.stamp, count) if file else None
        if stored is None and dataset.num_tokens >= _TOKENS_WORTH_A_NOTICE:
            logger.info(f"Reading {dataset.prefix}.bin once through, to compare its documents.")
        for first in range(start, stop, _HASHES_AT_ONCE):
            last = min(first + _HASHES_AT_ONCE, stop)
            yield self._hashed(self.bounds(first, last)) if stored is None else stored[first:last]

    def _hashed(self, bounds: np.ndarray) -> np.ndarray:
        """Reads and hashes the documents between these bounds, a few million tokens at a time."""
        hashes = []
        while len(bounds) > 1:
            count = max(1, int(bounds.searchsorted(bounds[0] + _TOKENS_AT_ONCE, "right")) - 1)
            tokens = self.dataset.read(bounds[0], bounds[count])
            hashes.append(hash_documents(tokens, bounds[: count + 1] - bounds[0]))
            bounds = bounds[count:]
        return np.concatenate(hashes)


def count_duplicates(documents: Documents) -> int:
    """Returns how many of the documents have the same tokens as an earlier one."""
    return Repeats((batch[:, None] for batch in documents.hashes()), len(documents.numbers)).total


def find_leaks(
    held_out: Sequence[Documents], training: Sequence[Documents], cache_dir: StrPath | None = None
) -> list[np.ndarray]:
    """Returns, for each of `held_out`, whether each of its documents has the same tokens as one of `training`.

    Its memory grows with the held-out documents alone, and its result is cached.
    """

    def build() -> list[np.ndarray]:
        """Returns, for each held-out document, whether a training document has the same hash."""
        own = np.concatenate([batch for documents in held_out for batch in documents.hashes()])
        wanted, places = np.unique(own, return_inverse=True)
        is_found = np.zeros(len(wanted), bool)
        for documents in training:
            for batch in map(np.sort, documents.hashes()):  # Sorted keys are found several times as fast.
                nearest = wanted.searchsorted(batch).clip(max=len(wanted) - 1)
                is_found[nearest[wanted[nearest] == batch]] = True
        return [is_found[places]]

    key = {
        side: [(one.dataset.digest, one.numbers, one.by_sequence) for one in documents]
        for side, documents in (("held_out", held_out), ("training", training))
    }
    beside = held_out[0].dataset.folder
    leaks = cached(build, ["leaked"], label="leaks", key=key, cache_dir=cache_dir, beside=beside)["leaked"]
    return np.split(leaks, np.cumsum([len(documents.numbers) for documents in held_out])[:-1])
