"""Finds whether most of a dataset's documents are in other datasets, without reading much of those."""

import math
from collections.abc import Mapping

import numpy as np

from megalith.indexed_data import IndexedDataset

_SAMPLED_DOCUMENTS = 1024
_MOST_READS = 1 << 15
_HEAD_TOKENS = 32
_DOCUMENTS_AT_ONCE = 1 << 20
# A huge corpus has too many documents of any one length to read them all. But a merge keeps their order, and the
# lengths of several in a row are rare.
_RUN_LENGTHS = (4, 1)
_FILTER_SIZE, _MULTIPLIER = 1 << 20, 1_000_003


def contained_share(dataset: IndexedDataset, others: Mapping[IndexedDataset, int]) -> float | None:
    """Returns the share of sampled documents that are in the others, if the sample shows that most of them are.

    `others` gives for each dataset how many of its first tokens count.
    """
    by_sequence = dataset.num_documents == 1  # Some tools end no documents, and mean each sequence as one.
    for run in _RUN_LENGTHS:
        count = _document_count(dataset, by_sequence) - run + 1
        if count < 1:
            continue
        chosen = np.random.default_rng(0).choice(count, min(count, _SAMPLED_DOCUMENTS), replace=False)
        bounds = [_bounds(dataset, first, first + run, by_sequence) for first in chosen]
        sample = [(int(_keys(one, run)[0]), int(one[0]), int(one[1])) for one in bounds]
        keys, places = _candidates(np.unique([key for key, _, _ in sample]), others, run, by_sequence)
        affordable = set(keys.tolist())
        documents = [
            dataset.read(start, stop) for key, start, stop in sample if key in affordable and stop > start
        ]
        if not documents:
            continue
        share = _count_found(documents, list(others), places) / len(documents)
        is_whole = run == 1 and len(chosen) == count and all(key in affordable for key, _, _ in sample)
        margin = 0 if is_whole else 3 * math.sqrt(0.25 / len(documents))  # Three standard errors.
        if share > 0.5 + margin:
            return share
    return None


def _document_count(dataset: IndexedDataset, by_sequence: bool) -> int:
    return len(dataset) if by_sequence else dataset.num_documents


def _bounds(dataset: IndexedDataset, first: int, stop: int, by_sequence: bool) -> np.ndarray:
    """Returns the token at which each of these documents starts, and then the end of the last."""
    sequences = np.arange(first, stop + 1) if by_sequence else dataset.document_index[first : stop + 1]
    inside = sequences.searchsorted(len(dataset))
    return np.append(dataset.starts(sequences[:inside]), np.full(len(sequences) - inside, dataset.num_tokens))


def _keys(bounds: np.ndarray, run: int) -> np.ndarray:
    """Returns a hash of the lengths of each `run` consecutive documents."""
    lengths = np.diff(bounds).astype(np.int64, copy=False)
    keys = lengths[: len(lengths) - run + 1]
    for offset in range(1, run):
        keys = keys * _MULTIPLIER + lengths[offset : offset + len(keys)]
    return keys


def _candidates(
    keys: np.ndarray, others: Mapping[IndexedDataset, int], run: int, by_sequence: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Goes through the indices once, and gives up the commonest keys whenever there would be too much to read.

    Returns the keys that are left, and a row for each document with one: its key, dataset, start and end.
    """
    places = np.empty((0, 4), np.int64)
    for number, (other, limit) in enumerate(others.items()):
        count = _document_count(other, by_sequence)
        for first in range(0, count - run + 1, _DOCUMENTS_AT_ONCE):
            bounds = _bounds(other, first, min(first + _DOCUMENTS_AT_ONCE + run - 1, count), by_sequence)
            own, may_match = _keys(bounds, run), np.zeros(_FILTER_SIZE, bool)
            may_match[keys & (_FILTER_SIZE - 1)] = True
            hits = np.flatnonzero(may_match[own & (_FILTER_SIZE - 1)])  # Much faster than `isin` alone.
            hits = hits[np.isin(own[hits], keys) & (bounds[hits] < limit)]
            found = np.column_stack([own[hits], np.full(len(hits), number), bounds[hits], bounds[hits + 1]])
            places = np.concatenate([places, found])
            if len(places) > _MOST_READS:
                present, counts = np.unique(places[:, 0], return_counts=True)
                rarest_first = counts.argsort()
                keys = np.setdiff1d(keys, present[rarest_first][counts[rarest_first].cumsum() > _MOST_READS])
                places = places[np.isin(places[:, 0], keys)]
    return keys, places


def _count_found(documents: list[np.ndarray], others: list[IndexedDataset], places: np.ndarray) -> int:
    missing: dict[tuple[int, ...], list[np.ndarray]] = {}
    for document in documents:
        missing.setdefault((len(document), *document[:_HEAD_TOKENS].tolist()), []).append(document)
    for _, number, start, stop in places.tolist():
        head = (stop - start, *others[number].read(start, min(stop, start + _HEAD_TOKENS)).tolist())
        if missing.get(head):
            tokens = others[number].read(start, stop)
            missing[head] = [document for document in missing[head] if not np.array_equal(document, tokens)]
    return len(documents) - sum(map(len, missing.values()))
