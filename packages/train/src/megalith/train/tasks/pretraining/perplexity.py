"""A GPT's perplexity on documents, each of which is read alone, through a sliding window."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from megalith.indexed_data import Column, IndexedDataset, read_text, read_texts, table_format
from megalith.tokenize import Tokenizer
from megalith.train.errors import TrainError
from megalith.train.inference.opening import OpenedModel
from megalith.train.inference.running import Running
from megalith.train.inference.trial import Outcome, Request, Trial

_LONGEST_USUAL_WINDOW = 2048
_LARGEST_EXPONENT = 700
_TEXTS_AT_ONCE = 256


class PerplexityTrial(Trial):
    def __init__(self, model: OpenedModel, files: Sequence[str], request: Request) -> None:
        request.allow("a GPT's perplexity", ("metric", "header", "window", "stride"), ["text"])
        window = window_of(model, request)
        stride = request.stride or window
        if stride > window:
            raise TrainError(
                f"--stride ({stride}) is above the window ({window}), so text would be skipped; lower it."
            )
        self._documents: list[np.ndarray] = []
        self._words = self._bytes = 0
        for file in files:
            for ids, text in _documents(file, model, request):
                if len(ids) > 1:
                    self._documents.append(ids)
                    self._words += len(text.split())
                    self._bytes += len(text.encode())
        if not self._documents:
            raise TrainError(
                f"{', '.join(files)}: there is no text to score. Give a document of two tokens or more."
            )
        self._windows = np.array(
            [(n, *one) for n, ids in enumerate(self._documents) for one in _windows(len(ids), window, stride)]
        )

    def run(self, running: Running) -> Outcome:
        _, starts, _, stops = self._windows.T
        total, count = running.token_loss(self._batch, stops - starts - 1)
        scores = {
            "loss": total / count,
            "perplexity": math.exp(min(total / count, _LARGEST_EXPONENT)),
            "word_perplexity": math.exp(min(total / max(1, self._words), _LARGEST_EXPONENT)),
            "bits_per_byte": total / math.log(2) / max(1, self._bytes),
        }
        counts = {
            "total": count,
            "documents": len(self._documents),
            "words": self._words,
            "bytes": self._bytes,
        }
        return Outcome(scores | counts)

    def _batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        windows = self._windows[rows]
        return next_token_batch(
            [(self._documents[n][start:stop], first - start) for n, start, first, stop in windows]
        )


def window_of(model: OpenedModel, request: Request) -> int:
    limit = model.config.position_limit
    if request.window and limit and request.window > limit:
        raise TrainError(f"--window ({request.window}) is above the model's {limit} positions; lower it.")
    return request.window or min(limit or _LONGEST_USUAL_WINDOW, _LONGEST_USUAL_WINDOW)


def next_token_batch(rows: Sequence[tuple[Sequence[int] | np.ndarray, int]]) -> dict[str, np.ndarray]:
    """Each row is some ids, and the place of the first that is scored."""
    lengths = np.array([len(ids) - 1 for ids, _ in rows])
    tokens = np.zeros((len(rows), lengths.max()), np.int64)
    labels = np.full_like(tokens, -1)
    for row, (ids, first) in enumerate(rows):
        tokens[row, : len(ids) - 1], labels[row, first - 1 : len(ids) - 1] = ids[:-1], ids[first:]
    return {"tokens": tokens, "lengths": lengths, "labels": labels}


def _windows(length: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """Where each starts, its first scored token, and its end. Every token but the first is scored once.

    Windows that do not overlap also score the token that follows them, which the next has no context for.
    """
    start, first = 0, 1
    while first < length:
        stop = min(start + window + (stride == window), length)
        yield start, first, stop
        start, first = start + stride, stop


def _documents(file: str, model: OpenedModel, request: Request) -> Iterator[tuple[np.ndarray, str]]:
    tokenizer, prefix = model.tokenizer, indexed_prefix(file)
    if not table_format(file) and (request.columns or request.header is not None):
        raise TrainError(f"{file} is no table, and has no columns; leave out --column and --header.")
    if prefix:
        yield from _indexed_documents(IndexedDataset(prefix), tokenizer)
        return
    texts = texts_of(file, "text", request) if table_format(file) else [read_text(file)]
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = texts[start : start + _TEXTS_AT_ONCE]
        for ids, text in zip(tokenizer.encode_batch(some), some, strict=True):
            yield np.array([*model.prompts.before, *ids], np.int32), text


def texts_of(file: str, role: str, request: Request) -> list[str]:
    column = Column(
        [request.columns.get(role, "0" if request.header is False else role)], f"--column {role}=NAME with"
    )
    return read_texts(
        file, [column], header=not column.is_numbered if request.header is None else request.header
    )[0]


def indexed_prefix(file: str) -> str | None:
    prefix = file.removesuffix(".idx").removesuffix(".bin")
    return prefix if Path(f"{prefix}.idx").expanduser().is_file() else None


def _indexed_documents(dataset: IndexedDataset, tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, str]]:
    dataset.check_tokenizer(tokenizer.fingerprint, tokenizer.behaviour)
    for first, stop in zip(dataset.document_index, dataset.document_index[1:], strict=False):
        tokens = dataset.token_range(range(first, stop))
        ids = np.array(dataset.read(tokens.start, tokens.stop), np.int32)
        yield ids, tokenizer.decode(ids.tolist())
