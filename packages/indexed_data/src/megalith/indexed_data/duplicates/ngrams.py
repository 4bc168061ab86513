"""Measures how much of some texts is in a corpus, by their n-grams of tokens."""

import hashlib
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from megalith.indexed_data.duplicates.documents import Documents
from megalith.indexed_data.indexed.cache import cached
from megalith.indexed_data.paths import StrPath

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE, _TOKENS_WORTH_A_NOTICE = 1 << 23, 1 << 31
_MOST_THREADS = 16


def count_ngrams_found(
    texts: Sequence[Sequence[int]], corpus: Sequence[Documents], size: int, cache_dir: StrPath | None = None
) -> np.ndarray:
    """Returns, for each text's ids, how many of its runs of `size` tokens stand in the corpus.

    It reads the whole corpus once, and caches the result.
    """
    lengths = np.array([len(ids) for ids in texts], np.int64)
    tokens = np.concatenate([np.zeros(0, np.int64), *texts]).astype(np.int64)

    def build() -> list[np.ndarray]:
        """Scans the corpus once, and returns how many of each text's n-grams it contains."""
        from megalith.indexed_data.kernels.ngrams import FILTER_SHIFT, hash_ngrams, mark_ngrams

        owners = np.repeat(np.arange(len(texts)), lengths)
        hashes = hash_ngrams(tokens, size)
        within_one = np.flatnonzero(owners[: len(hashes)] == owners[size - 1 :])
        wanted, places = np.unique(hashes[within_one], return_inverse=True)
        may_match, is_found = np.zeros(2 ** (64 - FILTER_SHIFT), bool), np.zeros(len(wanted), bool)
        may_match[wanted >> FILTER_SHIFT] = True

        def scan(task: tuple[Documents, int, int]) -> None:
            documents, start, stop = task
            mark_ngrams(documents.dataset.read(start, stop), size, may_match, wanted, is_found)

        tasks = [(one, *window) for one in corpus for window in _windows(one, size)]
        if sum(stop - start for _, start, stop in tasks) >= _TOKENS_WORTH_A_NOTICE:
            logger.info("Reading the training data once through, to look for the suites' texts in it.")
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
            list(threads.map(scan, tasks))
        return [np.bincount(owners[within_one[is_found[places]]], minlength=len(texts))]

    key = {
        "texts": hashlib.sha256(lengths.tobytes() + tokens.tobytes()).hexdigest(),
        "size": size,
        "corpus": [(one.dataset.digest, one.numbers, one.by_sequence) for one in corpus],
    }
    beside = corpus[0].dataset.folder
    return cached(build, ["found"], label="ngrams", key=key, cache_dir=cache_dir, beside=beside)["found"]


def _windows(documents: Documents, size: int) -> list[tuple[int, int]]:
    """Returns ranges of the documents' tokens that overlap enough for each n-gram to lie within one."""
    start, stop = (
        int(documents.bounds(end, end)[0]) for end in (documents.numbers.start, documents.numbers.stop)
    )
    return [
        (first, min(first + _TOKENS_AT_ONCE + size - 1, stop))
        for first in range(start, stop, _TOKENS_AT_ONCE)
    ]
