"""Turns queries and documents into a reranker's rows, and its logits into predictions."""

import logging
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from megalith.models import ModelConfig, RerankerConfig
from megalith.tokenize import Tokenizer
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.labelled.special_tokens import TokenTemplate
from megalith.train.tasks.labelled.token_rows import LabelLayout, TokenRows
from megalith.train.tasks.retrieval.examples import Query, ScoredPair
from megalith.train.tasks.retrieval.scoring import pair_row, ranking_row
from megalith.train.tasks.shared.cutting import cut_longest_first, without_middle
from megalith.train.tasks.shared.streaming import chunks

logger = logging.getLogger("megalith.train")

LABELS = LabelLayout(is_float=True)
_EXAMPLES_AT_ONCE = 1024


class PairEncoder:
    """Tokenizes and scores pairs as a model's head says. `max_length` replaces the head's own."""

    def __init__(self, model: ModelConfig, tokenizer: Tokenizer, max_length: int | None = None) -> None:
        self._settings = model.head.reranker or RerankerConfig(sigmoid=False)  # type: ignore[union-attr]
        self._tokenizer, self._template = tokenizer, TokenTemplate(tokenizer, model, 2)
        self.max_length = max_length or min(
            self._settings.max_length or model.max_positions, model.max_positions
        )
        if not self._template.size + 2 <= self.max_length <= model.max_positions:
            raise TrainError(
                f"the model reads pairs of {self._template.size + 2} to {model.max_positions} tokens, but the maximum "
                f"length is {self.max_length}; change it."
            )

    def rows(self, examples: Sequence[Query | ScoredPair]) -> TokenRows:
        """Returns a row for each scored pair, or for each document of each query, with its label."""
        rows, room = TokenRows(self._template, LABELS), self.max_length - self._template.size
        for chunk in chunks(examples, lambda example: example.texts):
            texts = list({text for example in chunk for text in example.texts})
            encoded = self._tokenizer.encode_batch(without_middle(text, room) for text in texts)
            ids_of = dict(zip(texts, encoded, strict=True))
            for example in chunk:
                first, *others = (ids_of[text] for text in example.texts)
                for number, other in enumerate(others):
                    label = number < len(example.positives) if isinstance(example, Query) else example.score
                    is_long = len(first) + len(other) > room
                    rows.add_row(
                        cut_longest_first([first, other], room, "right") if is_long else [first, other],
                        [label],
                    )
                    rows.end_example(is_long)
        return rows

    def predictions(
        self, examples: Sequence[Query | ScoredPair], logits: Sequence[float]
    ) -> list[Prediction]:
        """Returns each pair's score, or each query's documents with the best first, given the logit of each row."""
        raw = np.nan_to_num(np.asarray(logits, np.float64), nan=-np.inf, neginf=-np.inf, posinf=np.inf)
        scores = torch.from_numpy(raw).sigmoid().numpy() if self._settings.sigmoid else raw
        predictions, stop = [], 0
        for example in examples:
            start, stop = stop, stop + len(example.texts) - 1
            if isinstance(example, ScoredPair):
                predictions.append(pair_row(example.texts, scores[start]))
                continue
            # The positives stand first, and must not win a tie by that.
            order = np.argsort(raw[start:stop], kind="stable")[::-1]
            predictions.append(
                ranking_row(example.text, [example.texts[1 + at] for at in order], scores[start + order])
            )
        return predictions

    def run(self, runner: BatchRunner, examples: Sequence[Any]) -> list[Prediction]:
        """Returns the model's `predictions`, and warns if any pairs were cut. All ranks must call it."""
        remaining, logits, cut = iter(examples), list[float](), 0
        add_progress = runner.counter(sum(len(example.texts) - 1 for example in examples))
        while chunk := list(islice(remaining, _EXAMPLES_AT_ONCE)):
            rows = self.rows(chunk)

            def run_batch(indices: np.ndarray, rows: TokenRows = rows) -> list[float]:
                """Returns the logit of each of these pairs."""
                found = runner.model.predict(runner.prepare(rows.batch(indices))[0])[:, 0].tolist()
                add_progress(len(indices))
                return found

            logits += runner.without_progress().map_rows(run_batch, rows.lengths)
            cut += rows.long_examples
        if cut and runner.is_first_rank:
            logger.warning(f"{cut:,} of the {len(logits):,} pairs are cut to {self.max_length:,} tokens.")
        return self.predictions(examples, logits)


def check_candidates(examples: Sequence[Query | ScoredPair], files: str, setting: str) -> None:
    """Raises if queries have nothing but relevant documents to rank. `setting` names a column of negatives."""
    if all(isinstance(example, Query) and not example.negatives for example in examples):
        raise no_negatives_error(files, setting)


def no_negatives_error(files: str, setting: str) -> TrainError:
    """Returns the error for files in which no query has an irrelevant document."""
    return TrainError(
        f"no query in {files} has negatives, and a reranker must tell those from its positives. Add a column "
        f"`negatives` with irrelevant documents, or name it with {setting}."
    )
