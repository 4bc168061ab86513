"""Tokenizes and scores continuations of texts, by the rules of lm-evaluation-harness."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from megalith.models import Likelihood, log_likelihoods
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestRequest
from megalith.train.tasks.shared.streaming import chunks

logger = logging.getLogger("megalith.train")

# What the harness assumes for a model whose positions have no limit.
_DEFAULT_MAX_LENGTH = 2048
# The tokens of one call are held as Python lists, and what all rows share is computed once in each call.
_TOKENS_PER_CALL = 2**22


class TextRow(NamedTuple):
    """A context, and the continuations to score after it."""

    where: str
    """What error messages call the row."""
    context: str
    continuations: Sequence[str]


TokenRow = list[tuple[np.ndarray, list[int]]]
"""The ids of a row's context and continuation, for each of its continuations."""


class ContinuationEncoder:
    """Turns texts into the model's ids, which are cut from the left to `max_length`."""

    def __init__(self, model: OpenedModel, request: TestRequest, *, allow_special: bool) -> None:
        limit = model.config.position_limit
        if request.max_length and limit and request.max_length > limit:
            raise TrainError(
                f"--max-length ({request.max_length}) is above the model's {limit} positions; lower it."
            )
        self.max_length = request.max_length or limit or _DEFAULT_MAX_LENGTH
        self.has_encoder = model.config.has_encoder
        self.tokenizer = tokenizer = model.tokenizer
        starts = (tokenizer.bos_id, tokenizer.eos_id, tokenizer.eod_id)
        self.start_id = next((start for start in starts if start is not None), 0)
        """The token that stands for an empty context."""
        self._allow_special = allow_special
        self._before, self._after = model.prompts.before, model.prompts.after if self.has_encoder else []

    def contexts(self, texts: Iterable[str]) -> list[list[int]]:
        """Returns each text's ids with the model's special tokens, unless the text starts with them already."""
        before = self._before
        return [
            [*(before if ids[: len(before)] != before else ()), *ids, *self._after]
            for ids in self._bare(texts)
        ]

    def encode(self, rows: Iterable[TextRow]) -> list[TokenRow]:
        """Returns the rows' ids, and warns if any are cut. Raises for a continuation that cannot fit."""
        encoded, cut = [], []
        for chunk in chunks(rows, lambda row: [row.context] * len(row.continuations)):
            # White space at the context's end belongs to the continuation's first token.
            contexts = self.contexts(row.context.rstrip() for row in chunk)
            wholes = iter(self._wholes(chunk))
            for row, context in zip(chunk, contexts, strict=True):
                pairs = [self._split(row, context, next(wholes)) for _ in row.continuations]
                rooms = [
                    self.max_length if self.has_encoder else self.max_length + 1 - len(ids)
                    for _, ids in pairs
                ]
                if any(len(given) > room for (given, _), room in zip(pairs, rooms, strict=True)):
                    cut.append(row.where)
                shared = np.array(context, np.int32)
                encoded.append(
                    [
                        ((shared if given is context else np.array(given, np.int32))[-room:], ids)
                        for (given, ids), room in zip(pairs, rooms, strict=True)
                    ]
                )
        if cut:
            logger.warning(
                f"{len(cut):,} row(s) are cut on the left to {self.max_length:,} tokens; the first is {cut[0]}."
            )
        return encoded

    def _bare(self, texts: Iterable[str]) -> list[list[int]]:
        return self.tokenizer.encode_batch(texts, allow_special=self._allow_special)

    def _wholes(self, rows: Sequence[TextRow]) -> list[list[int]]:
        """Returns the ids of each continuation: for a GPT joined to its context, and for a T5 alone."""
        if self.has_encoder:
            return self._bare(
                row.context[len(row.context.rstrip()) :] + text for row in rows for text in row.continuations
            )
        return self.contexts(row.context + text for row in rows for text in row.continuations)

    def _split(self, row: TextRow, context: list[int], whole: list[int]) -> tuple[list[int], list[int]]:
        """Returns the ids that are given, and those that are scored: all beyond the context's number of tokens."""
        ids = whole if self.has_encoder else whole[len(context) :]
        if (
            not ids and whole != context and len(whole) > 1
        ):  # The continuation has merged into the last token.
            context, ids = whole[:-1], whole[-1:]
        if not context:
            context, ids = (ids[:1], ids[1:]) if ids[:1] == [self.start_id] else ([self.start_id], ids)
        if not ids:
            raise TrainError(
                f"{row.where}: a choice has no tokens with this tokenizer. Correct or remove it."
            )
        if len(ids) > self.max_length:
            raise TrainError(
                f"{row.where}: a choice has {len(ids):,} tokens, and the model reads {self.max_length:,}. Shorten it."
            )
        return context, ids


def score_rows(runner: BatchRunner, rows: Sequence[TokenRow]) -> list[list[Likelihood]]:
    """Returns the likelihood of each row's continuations. Every rank must call it, and gets all results."""
    ranks = runner.world_size
    tokens = sum(len(given) + len(ids) for row in rows for given, ids in row)
    shares = np.array_split(np.arange(len(rows)), ranks * (1 + tokens // (ranks * _TOKENS_PER_CALL)))
    count = runner.counter(len(rows))

    def score_share(numbers: np.ndarray) -> list[list[Likelihood]]:
        """Returns the likelihood of each continuation in these rows, which are this rank's share."""
        pairs = [(given.tolist(), ids) for number in numbers for given, ids in rows[number]]
        rows_per_pair = len(numbers) / max(1, len(pairs))
        batch_size = runner.batch_size and round(runner.batch_size / (rows_per_pair or 1))
        results = iter(
            log_likelihoods(
                runner.model, pairs, batch_size=batch_size, progress=lambda done: count(done * rows_per_pair)
            )
        )
        return [[next(results) for _ in rows[number]] for number in numbers]

    return runner.without_progress().map_shares(score_share, shares)
