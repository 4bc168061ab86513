"""Reads a dataset in the units that a model needs, whichever it was stored in."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.dataset import CUT_ARRAYS, IndexedDataset
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.mapping import LONGEST_SENTENCE, has_long_sentence

# Up to these shares of the tokens, text is left out as Megatron leaves it out, and the samples are Megatron's.
_MOST_TOO_LONG, _MOST_UNPAIRED = 0.1, 0.5


def whole_documents(dataset: IndexedDataset, cache_dir: StrPath | None = None) -> IndexedDataset:
    """Returns the dataset with one sequence for each document, as GPT needs. That may be `dataset` itself."""
    if dataset.ends_no_documents or np.diff(dataset.document_index).max(initial=0) <= 1:
        return dataset

    def build() -> list[np.ndarray]:
        """Returns the lengths, offsets and document index of a view in which each document is one sequence."""
        bounds = np.append(dataset.starts(np.arange(len(dataset))), dataset.num_tokens)[
            dataset.document_index
        ]
        return [np.diff(bounds), bounds[:-1], np.arange(len(bounds))]

    return _recut(dataset, build, "documents", cache_dir)


def short_sequences(
    dataset: IndexedDataset, max_tokens: int, min_sentences: int, cache_dir: StrPath | None = None
) -> IndexedDataset:
    """Returns the dataset with long sequences cut into pieces, if BERT's or T5's samples would lose much text.

    Documents keep their numbers. A dataset that loses little comes back as it is.
    """
    bounds, is_paired = dataset.document_index, min_sentences > 1
    sentences = np.diff(bounds)
    is_unsplit = sentences.max(initial=0) <= 1
    if is_unsplit and is_paired:
        raise DataError(
            f"{dataset.prefix} has one sequence per document, but the sentence head needs documents split into "
            "sentences. Run `megalith preprocess` with --split-sentences and use the prefix that ends in _sentence, "
            "or set `binary_head` to 0."
        )
    lone, skipped = bounds[:-1][sentences == 1], has_long_sentence(dataset, bounds)
    too_long = (dataset.lengths[lone] - max_tokens).clip(min=0).sum(dtype=np.int64)
    too_long += (dataset.ends(bounds[1:][skipped] - 1) - dataset.starts(bounds[:-1][skipped])).sum()
    unpaired = dataset.lengths[lone].sum(dtype=np.int64) * is_paired
    total = dataset.num_tokens
    if too_long <= _MOST_TOO_LONG * total * (not is_unsplit) and unpaired <= _MOST_UNPAIRED * total:
        return dataset
    piece = math.ceil(max_tokens / max(min_sentences, math.ceil(max_tokens / LONGEST_SENTENCE)))

    def build() -> list[np.ndarray]:
        """Returns the pieces' lengths, their first tokens' offsets, and each document's first piece."""
        lengths, sizes = dataset.lengths.astype(np.int64), np.full(len(dataset), piece)
        if is_paired:
            sizes[lone] = (-(-lengths[lone] // 2)).clip(1, piece)
        counts = np.maximum(1, -(-lengths // sizes))
        if not is_paired:  # Grouping joins a document's last two sequences, so an empty one goes last.
            counts += counts > 1
        firsts = np.append(0, np.cumsum(counts))
        owners = np.repeat(np.arange(len(dataset)), counts)
        within = (np.arange(len(owners)) - firsts[owners]) * sizes[owners]
        within = np.minimum(within, lengths[owners])
        pieces = np.minimum(sizes[owners], lengths[owners] - within)
        return [pieces.astype(np.int32), dataset.starts(owners) + within, firsts[bounds]]

    return _recut(dataset, build, f"pieces-{piece}-{min_sentences}", cache_dir)


def _recut(
    dataset: IndexedDataset, build: Callable[[], Sequence[np.ndarray]], unit: str, cache_dir: StrPath | None
) -> IndexedDataset:
    """Returns a view of the dataset with the sequences that `build` gives, which are cached under the name `unit`."""
    return dataset.recut(dataset.cached(build, CUT_ARRAYS, unit, {}, cache_dir))
