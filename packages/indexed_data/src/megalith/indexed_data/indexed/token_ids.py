"""Reads token ids from a dataset, and refuses those outside the vocabulary."""

import bisect
from collections.abc import Iterator

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.dataset import IndexedDataset

_WINDOW, _WINDOW_OF_A_PASS = 1 << 16, 1 << 21


def first_invalid_id(ids: np.ndarray, size: int | None) -> int | None:
    """Returns the flat position of the first id that is negative or not below `size`, or None."""
    if not ids.size or (ids.min() >= 0 and (size is None or int(ids.max()) < size)):
        return None
    return int(np.argmax(ids < 0 if size is None else (ids < 0) | (ids >= size)))


def invalid_id_error(place: str, token: int, vocab_size: int | None) -> DataError:
    """Returns the error for a token id outside the vocabulary. `place` says where it stands."""
    if token < 0:
        return DataError(f"{place} has the negative token id {token}. The data is damaged; make it again.")
    return DataError(
        f"{place} has the token id {token}, but the vocabulary has only {vocab_size} tokens. "
        "Name the tokenizer that made this data as `--tokenizer`, or make the data again with this one."
    )


def windows(tokens: range, limit: int | None) -> Iterator[tuple[int, int]]:
    """Yields (start, stop) ranges that cover `tokens`, or about `limit` of them, evenly spread."""
    size = _WINDOW_OF_A_PASS if limit is None else min(_WINDOW, limit)
    stride = 1 if limit is None else max(1, -(-len(tokens) // limit))
    for start in tokens[:: size * stride]:
        yield start, min(start + size, tokens.stop)


def check_ids(dataset: IndexedDataset, tokens: range, vocab_size: int | None, limit: int | None) -> None:
    """Raises if a range of tokens has an id outside the vocabulary. With a `limit`, about so many are read."""
    for start, stop in windows(tokens, limit):
        ids = dataset.read(start, stop)
        if (offset := first_invalid_id(ids, vocab_size)) is not None:
            sequence = bisect.bisect_right(
                range(len(dataset)), start + offset, key=lambda i: int(dataset.ends(i))
            )
            position = start + offset - dataset.starts(sequence)
            place = f"{dataset.prefix}.bin: sequence {sequence}, position {position}"
            raise invalid_id_error(place, int(ids[offset]), vocab_size)


def gather(dataset: IndexedDataset, starts: np.ndarray, stops: np.ndarray, vocab_size: int) -> np.ndarray:
    """Returns these ranges of a dataset's tokens, checked and joined into one int64 array."""
    stretches = list(zip(starts.tolist(), stops.tolist(), strict=True))
    pieces = dataset.read_ranges(stretches)
    ids = np.concatenate(pieces, dtype=np.int64) if pieces else np.zeros(0, np.int64)
    if first_invalid_id(ids, vocab_size) is not None:
        for start, stop in stretches:
            check_ids(dataset, range(start, stop), vocab_size, limit=None)
    return ids
