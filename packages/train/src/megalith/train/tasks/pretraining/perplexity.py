"""Tests a GPT's perplexity on documents, each of which is read by itself through a sliding window."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from megalith.indexed_data import Column, IndexedDataset, read_text, read_texts, table_format
from megalith.tokenize import Tokenizer
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult, indexed_prefix
from megalith.train.tasks.pretraining.datasets import check_record
from megalith.train.tasks.shared.generation_scoring import LOSS_METRICS, asks_for_text_metric, perplexity

_LARGEST_DEFAULT_WINDOW = 2048
_TEXTS_AT_ONCE = 256


class ScoredTokens(NamedTuple):
    """The token ids that a GPT reads in one row. Those from `first` on are scored, and those before are context."""

    ids: Sequence[int] | np.ndarray
    first: int


class PerplexityTest(TestJob):
    """Scores every token of each document once, apart from the first."""

    metrics = dict.fromkeys(LOSS_METRICS, "min")

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score any GPT that has no task's head."""
        if not model.is_causal_lm:
            return None
        options = ["metric", "header", "window", "stride"]
        if asks_for_text_metric(request):  # Then the metric is the mistake, and `__init__` says so.
            options += request.given_options()
        return Offer(Match.MODEL, "a GPT's perplexity", options, ["text"])

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        if asks_for_text_metric(request):
            raise TrainError(
                f"the metric {request.metric} cannot score a GPT on plain text; use perplexity or last_word."
            )
        window = window_length(model, request)
        stride = request.stride or window
        if stride > window:
            raise TrainError(
                f"--stride ({stride}) is above the window ({window}), so text would be skipped; lower it."
            )
        self._documents: list[np.ndarray] = []
        self._words = self._bytes = 0
        for file in request.files:
            for ids, text in read_documents(file, model.tokenizer, request, model.prompts.before):
                if len(ids) > 1:
                    self._documents.append(ids)
                    self._words += len(text.split())
                    self._bytes += len(text.encode())
        if not self._documents:
            raise TrainError(
                f"{', '.join(request.files)}: there is no text to score. Give a document of two tokens or more."
            )
        self._windows = np.array(
            [
                (document, *bounds)
                for document, ids in enumerate(self._documents)
                for bounds in _window_bounds(len(ids), window, stride)
            ]
        )

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the loss per token, and the same per word and per byte."""
        _, starts, _, stops = self._windows.T
        loss, tokens = runner.token_loss(self._batch, stops - starts - 1)
        return TestResult(
            {
                "loss": loss / tokens,
                "perplexity": perplexity(loss / tokens),
                "word_perplexity": perplexity(loss / max(1, self._words)),
                "bits_per_byte": loss / math.log(2) / max(1, self._bytes),
                "total": tokens,
                "documents": len(self._documents),
                "words": self._words,
                "bytes": self._bytes,
            }
        )

    def _batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns these windows as a batch in which only each window's new tokens are scored."""
        return next_token_batch(
            [
                ScoredTokens(self._documents[document][start:stop], first - start)
                for document, start, first, stop in self._windows[rows]
            ]
        )


def window_length(
    model: OpenedModel, request: TestRequest, largest_default: int = _LARGEST_DEFAULT_WINDOW
) -> int:
    """Returns how many tokens the model reads at once: --window, or else its limit, up to `largest_default`."""
    limit, window = model.config.position_limit, request.options.get("window")
    if window and limit and window > limit:
        raise TrainError(f"--window ({window}) is above the model's {limit} positions; lower it.")
    return window or min(limit or largest_default, largest_default)


def next_token_batch(rows: Sequence[ScoredTokens]) -> dict[str, np.ndarray]:
    """Returns a GPT's padded batch, in which only the rows' scored tokens have labels."""
    lengths = np.array([len(row.ids) - 1 for row in rows])
    tokens = np.zeros((len(rows), lengths.max()), np.int64)
    labels = np.full_like(tokens, -1)
    for number, (ids, first) in enumerate(rows):
        tokens[number, : len(ids) - 1] = ids[:-1]
        labels[number, first - 1 : len(ids) - 1] = ids[first:]
    return {"tokens": tokens, "lengths": lengths, "labels": labels}


def read_column(file: str, role: str, request: TestRequest) -> list[str]:
    """Returns a table's texts for that role: the column that --column names, or else the one named as the role."""
    name = request.columns.get(role, "0" if request.header is False else role)
    column = Column([name], f"--column {role}=NAME with")
    has_header = not column.is_numbered if request.header is None else request.header
    return read_texts(file, [column], header=has_header)[0]


def _window_bounds(length: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """Yields each window's start, its first scored token and its end. Every token but the first is scored once.

    Windows that do not overlap also score the token that follows them, since the next window has no context for it.
    """
    start, first = 0, 1
    while first < length:
        stop = min(start + window + (stride == window), length)
        yield start, first, stop
        start, first = start + stride, stop


def read_documents(
    file: str, tokenizer: Tokenizer, request: TestRequest, before: Sequence[int] = ()
) -> Iterator[tuple[np.ndarray, str]]:
    """Yields the ids and the text of each row of a table, each document of a dataset, or a whole text file.

    The ids of a text start with `before`. A dataset's are as it stores them.
    """
    if not table_format(file) and (request.columns or request.header is not None):
        raise TrainError(f"{file} is no table, and has no columns; leave out --column and --header.")
    if prefix := indexed_prefix(file):
        yield from _indexed_documents(IndexedDataset(prefix), tokenizer)
        return
    texts = read_column(file, "text", request) if table_format(file) else [read_text(file)]
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunk = texts[start : start + _TEXTS_AT_ONCE]
        for ids, text in zip(tokenizer.encode_batch(chunk), chunk, strict=True):
            yield np.array([*before, *ids], np.int32), text


def _indexed_documents(dataset: IndexedDataset, tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, str]]:
    """Yields each document's ids and text, after checking that the dataset was made with this tokenizer."""
    check_record(dataset, tokenizer)
    for first, stop in zip(dataset.document_index, dataset.document_index[1:], strict=False):
        tokens = dataset.token_range(range(first, stop))
        ids = np.array(dataset.read(tokens.start, tokens.stop), np.int32)
        yield ids, tokenizer.decode(ids.tolist())
