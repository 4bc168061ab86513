"""Holds tokenized examples compactly, and makes a head's batches from them."""

import array
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megalith.indexed_data import Records, RecordWriter
from megalith.train.tasks.labelled.special_tokens import TokenTemplate

logger = logging.getLogger("megalith.train")

NO_LABEL = -1
"""The label of a token or a row that stays out of the loss."""

Warnings = dict[str, tuple[int, str]]
"""For each warning, how many examples it is about and where the first is. Its text has {count} and {place}."""


class LabelLayout(NamedTuple):
    """The type and the shape of a head's labels."""

    is_float: bool = False
    is_per_token: bool = False
    """Whether each token has a label. Otherwise each row has the same number of labels, or any of `classes`."""
    classes: int = 0
    """If not 0, a row lists any number of so many classes, and a batch has 0 or 1 for each class."""


class TokenRows:
    """The rows of some examples, in memory. A long example may have several rows, which follow each other."""

    def __init__(self, template: TokenTemplate, layout: LabelLayout) -> None:
        self.template = template
        self._layout = layout
        self._tokens, self._types = array.array("i"), array.array("b")
        self._labels: array.array[Any] = array.array("f" if layout.is_float else "i")
        self._row_starts, self._label_starts = array.array("q", [0]), array.array("q", [0])
        self._first_rows = [0]  # Where each example's rows begin, and where the last one's end.
        self.long_examples = 0
        """How many examples did not fit one row."""
        self.has_loss = True
        """False if the head lacks some of the labels, so that the loss means nothing."""
        self.warnings: Warnings = {}

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def add_row(self, texts: Sequence[Sequence[int]], labels: Iterable[float]) -> None:
        """Adds a row to the current example, from the ids of its texts."""
        tokens, types = self.template.wrap(texts)
        self._tokens.extend(tokens)
        self._types.extend(types)
        self._labels.extend(labels)
        self._row_starts.append(len(self._tokens))
        self._label_starts.append(len(self._labels))

    def end_example(self, is_long: bool) -> None:
        """Closes the current example. `is_long` says that it was cut, or took several rows."""
        self._first_rows.append(len(self))
        self.long_examples += is_long

    def rows_of(self, example: int) -> slice:
        """Returns the rows of the example with that number."""
        return slice(self._first_rows[example], self._first_rows[example + 1])

    @property
    def lengths(self) -> np.ndarray:
        """Returns each row's number of tokens."""
        return np.diff(self._row_starts)

    def longest_first(self, examples: int | None = None) -> np.ndarray:
        """Returns the rows of the first so many examples, sorted by length so that batches need little padding."""
        count = len(self) if examples is None else self._first_rows[examples]
        return np.argsort(-self.lengths[:count], kind="stable")

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Returns these rows, padded."""
        return _pad([self._arrays(row) for row in indices], self._layout)

    def split_outputs(self, outputs: Sequence[Any], indices: np.ndarray) -> list[Any]:
        """Returns each row's outputs in the rows' own order, from those of the batches that took `indices` in turn."""
        if self._layout.is_per_token:  # A batch then has one output for each token that has a label.
            labelled_before = np.concatenate([[0], np.cumsum(np.asarray(self._labels) >= 0)])
            labelled_in_row = np.diff(labelled_before[np.asarray(self._row_starts)])
            by_row = np.split(np.concatenate(outputs), np.cumsum(labelled_in_row[indices])[:-1])
        else:
            by_row = [row for batch in outputs for row in batch]
        assert len(by_row) == len(indices)
        return [by_row[position] for position in np.argsort(indices)]

    def write(self, writer: RecordWriter) -> None:
        """Writes every row for `StoredRows`. Records hold only int32, so a float label is kept as its bits."""
        for row in range(len(self)):
            ids, types, labels = self._arrays(row)
            writer.add(ids, types, labels.view(np.int32))

    def _arrays(self, row: int) -> list[np.ndarray]:
        """Returns a row's ids, token types and labels."""
        tokens = slice(self._row_starts[row], self._row_starts[row + 1])
        labels = slice(self._label_starts[row], self._label_starts[row + 1])
        return [
            np.asarray(self._tokens[tokens]),
            np.asarray(self._types[tokens]),
            np.asarray(self._labels[labels]),
        ]


class StoredRows:
    """Gives the same batches as some `TokenRows`, from the records that they wrote."""

    def __init__(self, records: Records, layout: LabelLayout) -> None:
        self._records, self._layout = records, layout

    def __len__(self) -> int:
        return len(self._records)

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Returns these rows, padded."""
        dtype = np.float32 if self._layout.is_float else np.int32
        records = (self._records[index] for index in indices)
        return _pad([[ids, types, labels.view(dtype)] for ids, types, labels in records], self._layout)


def add_warning(warnings: Warnings, text: str, place: str, count: int = 1) -> None:
    """Counts so many more examples towards a warning. The place of its first example is kept."""
    earlier, first_place = warnings.get(text, (0, place))
    warnings[text] = earlier + count, first_place


def log_warnings(warnings: Mapping[str, Sequence[Any]]) -> None:
    """Logs each of the `Warnings` once, with its count and its first place."""
    for text, (count, place) in warnings.items():
        logger.warning(text.format(count=f"{count:,}", place=place))


def _pad(rows: Sequence[Sequence[np.ndarray]], layout: LabelLayout) -> dict[str, np.ndarray]:
    """Returns the batch of these rows, each of which is its ids, token types and labels."""
    tokens, types, labels = zip(*rows, strict=True) if rows else ((), (), ())
    lengths = np.array([len(ids) for ids in tokens], np.int64)
    is_real = np.arange(lengths.max(initial=1)) < lengths[:, None]

    def padded(arrays: Sequence[np.ndarray], fill: int) -> np.ndarray:
        values = np.full(is_real.shape, fill)
        values[is_real] = np.concatenate([np.empty(0, np.int64), *arrays])
        return values

    if layout.is_per_token:
        stacked = padded(labels, NO_LABEL)
    elif layout.classes:
        stacked = np.zeros((len(labels), layout.classes), np.int8)
        for row, classes in enumerate(labels):
            stacked[row, classes] = 1
    else:
        stacked = np.array(labels)
        stacked = stacked[:, 0] if stacked.shape[1:] == (1,) else stacked
    return {
        "tokens": padded(tokens, 0),
        "token_types": padded(types, 0),
        "lengths": lengths,
        "labels": stacked,
    }
