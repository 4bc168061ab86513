"""Tests a GPT as LAMBADA does: by whether its likeliest tokens spell each passage's last word."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from torch.nn import functional as F

from megalith.indexed_data import Column, column_names, read_lines, table_format
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.evaluation import Direction
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.pretraining.perplexity import (
    ScoredTokens,
    next_token_batch,
    read_column,
    window_length,
)
from megalith.train.tasks.shared.generation_scoring import perplexity

_SPLIT_COLUMNS = ("context", "continuation")


class _Passage(NamedTuple):
    """A text that is split before its last word."""

    context: str
    ending: str
    """The last word, with the space before it."""


class LastWordTest(TestJob):
    """Scores the share of last words whose every token is the likeliest, given the true tokens before it."""

    eval_options = "--metric exact_string_match"
    metrics: Mapping[str, Direction] = {"accuracy": "max", "last_word_perplexity": "min"}

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score a GPT if --metric is last_word."""
        if not model.is_causal_lm or request.metric != "last_word":
            return None
        options = ("metric", "header", "predictions", "window")
        return Offer(Match.OPTION, "the metric last_word", options, ("text", *_SPLIT_COLUMNS))

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._passages = [passage for file in request.files for passage in _read_passages(file, request)]
        if not self._passages:
            raise TrainError(f"{', '.join(request.files)}: there is no passage. Give a file that has some.")
        contexts = tokenizer.encode_batch(passage.context for passage in self._passages)
        wholes = tokenizer.encode_batch(passage.context + passage.ending for passage in self._passages)
        max_length = window_length(model, request) + 1  # The last token is predicted, and never read.
        self._rows = []
        for context, whole in zip(contexts, wholes, strict=True):
            context_tokens = len(os.path.commonprefix([context, whole]))  # noqa: RUF071 (these are no paths)
            word_tokens = max(1, len(whole) - context_tokens)
            ids = [*model.prompts.before, *whole][-max_length:]
            self._rows.append(ScoredTokens(ids, max(1, len(ids) - word_tokens)))

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the accuracy, the perplexity of the last words, and the word that the model gives each passage."""

        def guesses_and_losses(numbers: np.ndarray) -> list[tuple[list[int], float]]:
            """Returns, for each of these passages, the likeliest tokens at its last word and that word's loss."""
            rows = [self._rows[number] for number in numbers]
            inputs, _ = runner.prepare(next_token_batch(rows))
            logits = runner.model.predict(inputs).float()
            sizes = [len(row.ids) - row.first for row in rows]
            losses = F.cross_entropy(logits, inputs["labels"], reduction="none").cpu().split(sizes)
            guesses = logits.argmax(1).cpu().split(sizes)
            return [(ids.tolist(), float(loss.sum())) for ids, loss in zip(guesses, losses, strict=True)]

        results = runner.map_rows(guesses_and_losses, [len(row.ids) for row in self._rows])
        predictions = [
            {
                "input": passage.context,
                "pred": self._spell(passage, row, guess),
                "label": passage.ending.strip(),
            }
            for passage, row, (guess, _) in zip(self._passages, self._rows, results, strict=True)
        ]
        total = len(results)
        scores = {
            "accuracy": sum(row["pred"] == row["label"] for row in predictions) / total,
            "last_word_perplexity": perplexity(sum(loss for _, loss in results) / total),
            "total": total,
        }
        return TestResult(scores, predictions)

    def _spell(self, passage: _Passage, row: ScoredTokens, guess: list[int]) -> str:
        """Returns the guess as text, which equals the last word only if all its tokens are right."""
        word = passage.ending.strip()
        if guess == row.ids[row.first :]:
            return word
        text = self._tokenizer.decode(guess).strip()
        # Other tokens with the same letters go on with the context's last word, and start no new one.
        return passage.context.split()[-1] + text if text == word else text


def _read_passages(file: str, request: TestRequest) -> Iterator[_Passage]:
    """Reads passages from lines of text, from a column of texts, or from columns of contexts and endings."""
    if not table_format(file):
        return _split_last_words(file, read_lines(file))
    names_split_columns = request.columns.keys() & set(_SPLIT_COLUMNS)
    if names_split_columns or ("text" not in request.columns and _has_split_columns(file)):
        return _read_split_passages(file, request)
    return _split_last_words(file, read_column(file, "text", request))


def _has_split_columns(file: str) -> bool:
    columns = [Column([name], "") for name in _SPLIT_COLUMNS]
    keys = column_names(file, columns)
    return all(column.find(keys) for column in columns)


def _read_split_passages(file: str, request: TestRequest) -> Iterator[_Passage]:
    """Yields the passages of a table that has the context and the ending in two columns."""
    contexts, endings = (read_column(file, role, request) for role in _SPLIT_COLUMNS)
    for number, (context, ending) in enumerate(zip(contexts, endings, strict=True), 1):
        if not (context.strip() and ending.strip()):
            raise TrainError(f"{file}, row {number}: the context or the continuation is empty. Fill it in.")
        yield _Passage(context.rstrip(" "), f" {ending.strip()}")


def _split_last_words(file: str, texts: list[str]) -> Iterator[_Passage]:
    """Yields each text split before its last word. Blank texts are skipped, and a single word raises."""
    for number, text in enumerate(map(str.rstrip, texts), 1):
        parts = text.rsplit(None, 1)
        if len(parts) == 1:
            raise TrainError(
                f"{file}, row {number}: there is only one word. Give it a context, or remove the row."
            )
        if parts:
            yield _Passage(parts[0], text[len(parts[0]) :])
