"""Examples as token ids, inside the frame that the model expects."""

import array
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from megalith.indexed_data import Records
from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer

logger = logging.getLogger("megalith.train")

Notes = dict[str, tuple[int, str]]
"""For each warning, how many examples it is about, and the first one's place. Its text has {count} and {place}."""


class Frame:
    """The special tokens and token types around one text, or two."""

    def __init__(self, tokenizer: Tokenizer, model: ModelConfig, texts: int) -> None:
        probe = tokenizer.encode_padded(*["a"] * texts)
        cells = list(zip(probe["tokens"][0], probe["token_types"][0], probe["parts"][0], strict=True))
        cls, sep = tokenizer.cls_id, tokenizer.sep_id
        if model.has_encoder and cls is not None and sep is not None and cells[0][0] != cls:
            # As pretraining frames them, whatever the tokenizer's own habit.
            cells = [(cls, 0, -1), *(cell for n in range(texts) for cell in ((0, n, n), (sep, n, -1)))]
        highest_type = max(getattr(model, "token_types", 0) - 1, 0)
        self._cells = [
            (token, min(token_type, highest_type), part)
            for n, (token, token_type, part) in enumerate(cells)
            if part < 0 or n == 0 or cells[n - 1][2] != part
        ]
        self.size = sum(part < 0 for _, _, part in self._cells)

    def start_of(self, text: int, texts: Sequence[Sequence[int]]) -> int:
        """Where that text begins in its row."""
        parts = [part for _, _, part in self._cells]
        return sum(1 if part < 0 else len(texts[part]) for part in parts[: parts.index(text)])

    def around(self, texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """The row's ids, and their token types."""
        tokens: list[int] = []
        types: list[int] = []
        for token, token_type, part in self._cells:
            ids = [token] if part < 0 else texts[part]
            tokens += ids
            types += [token_type] * len(ids)
        return tokens, types


class TokenRows:
    """The samples of some examples. A long example may have several rows, which follow each other."""

    def __init__(self, frame: Frame, label_type: str = "i", *, label_per_token: bool = False) -> None:
        self.frame, self._label_per_token = frame, label_per_token
        self._tokens, self._types = array.array("i"), array.array("b")
        self._labels: array.array[Any] = array.array(label_type)
        self._starts = array.array("q", [0])
        self.first_rows = [0]
        """Where each example's rows begin, and where the last one's end."""
        self.long = 0
        """How many examples did not fit one row."""
        self.has_loss = True
        """False if the head lacks some of the labels."""
        self.notes: Notes = {}

    def add(self, texts: Sequence[Sequence[int]], labels: Iterable[float]) -> None:
        tokens, types = self.frame.around(texts)
        self._tokens.extend(tokens)
        self._types.extend(types)
        self._labels.extend(labels)
        self._starts.append(len(self._tokens))

    def end_example(self, is_long: bool) -> None:
        self.first_rows.append(len(self))
        self.long += is_long

    def __len__(self) -> int:
        return len(self._starts) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._starts)

    def record(self, row: int) -> list[np.ndarray]:
        """Returns a row's ids, token types and labels."""
        own, width = slice(self._starts[row], self._starts[row + 1]), len(self._labels) // len(self)
        labels = self._labels[own if self._label_per_token else slice(row * width, (row + 1) * width)]
        return [np.asarray(values) for values in (self._tokens[own], self._types[own], labels)]

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return _batch([self.record(row) for row in indices], self._label_per_token)

    def by_row(self, outputs: Sequence[Any], indices: np.ndarray) -> list[np.ndarray]:
        """Returns each row's outputs in the rows' own order, from those for the batches of these indices."""
        batches = [np.asarray(output) for output in outputs]
        if self._label_per_token:
            before = np.concatenate([[0], np.cumsum(np.asarray(self._labels) >= 0)])[np.asarray(self._starts)]
            found = np.split(np.concatenate(batches), np.cumsum(np.diff(before)[indices])[:-1])
        else:
            found = [row for batch in batches for row in batch]
        assert len(found) == len(indices)
        return [found[place] for place in np.argsort(indices)]

    def longest_first(self, examples: int | None = None) -> np.ndarray:
        """The rows of the first so many examples. Neighbours of like length need the least padding."""
        count = len(self) if examples is None else self.first_rows[examples]
        return np.argsort(-self.lengths[:count], kind="stable")


class StoredRows:
    """The samples of some `TokenRows`, whose records are kept with their labels' bits as int32."""

    def __init__(self, records: Records, head_kind: str) -> None:
        self._records, self._kind = records, head_kind

    def __len__(self) -> int:
        return len(self._records)

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        label_type = np.float32 if self._kind == "regression" else np.int32
        records = (self._records[index] for index in indices)
        return _batch(
            [[ids, types, labels.view(label_type)] for ids, types, labels in records], self._kind == "tagging"
        )


def add_note(notes: Notes, text: str, place: str, count: int = 1) -> None:
    earlier, first = notes.get(text, (0, place))
    notes[text] = earlier + count, first


def log_notes(notes: Mapping[str, Sequence[Any]]) -> None:
    for text, (count, place) in notes.items():
        logger.warning(text.format(count=f"{count:,}", place=place))


def _batch(records: Sequence[Sequence[np.ndarray]], label_per_token: bool) -> dict[str, np.ndarray]:
    tokens, types, labels = zip(*records, strict=True) if records else ((), (), ())
    lengths = np.array([len(ids) for ids in tokens], np.int64)
    is_real = np.arange(lengths.max(initial=1)) < lengths[:, None]

    def padded(rows: Sequence[np.ndarray], fill: int) -> np.ndarray:
        values = np.full(is_real.shape, fill)
        values[is_real] = np.concatenate([np.empty(0, np.int64), *rows])
        return values

    stacked = padded(labels, -1) if label_per_token else np.array(labels)
    return {
        "tokens": padded(tokens, 0),
        "token_types": padded(types, 0),
        "lengths": lengths,
        "labels": stacked[:, 0] if not label_per_token and stacked.shape[1:] == (1,) else stacked,
    }
