"""Stores an embedding model's training rows, and makes global batches in which each distinct text is embedded once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from megalith.indexed_data import Concatenation
from megalith.train.interfaces.joint_loss import JointBatch, JointSamples
from megalith.train.tasks.embedding.encoder import TextEncoder, distinct, padded_batch
from megalith.train.tasks.embedding.losses import EmbeddingLoss, Rows
from megalith.train.tasks.retrieval.examples import Query, ScoredPair

Record = list[np.ndarray]
"""The ids of a query, its positive and its negatives; or those of two texts, and the bits of their score."""


def one_row_for_each_positive(queries: Sequence[Query]) -> list[Query]:
    """Returns the queries as rows, each of which has one positive and all its query's negatives."""
    return [query._replace(positives=(positive,)) for query in queries for positive in query.positives]


def records_of(examples: Sequence[Any], encoder: TextEncoder) -> list[Record]:
    """Returns a record for each scored pair, or for each positive of each query."""
    if isinstance(examples[0], ScoredPair):
        ids = iter(
            encoder.token_ids((text for pair in examples for text in pair.texts), encoder.default_prompt)
        )
        return [
            [next(ids), next(ids), np.array([pair.score], np.float32).view(np.int32)] for pair in examples
        ]
    rows, prompt_for = one_row_for_each_positive(examples), encoder.settings.prompt_for
    queries = encoder.token_ids((row.text for row in rows), prompt_for("query"))
    documents = iter(
        encoder.token_ids((text for row in rows for text in row.texts[1:]), prompt_for("document"))
    )
    return [
        [query, *(next(documents) for _ in row.texts[1:])] for query, row in zip(queries, rows, strict=True)
    ]


@dataclass(frozen=True)
class TextBatch(JointBatch):
    """A global batch's distinct inputs, longest first, and the rows that refer to them."""

    inputs: list[np.ndarray]
    sizes: Sequence[int]
    rows: Rows
    loss: EmbeddingLoss

    def micro_batch(self, number: int) -> dict[str, Any]:
        """Returns some consecutive inputs, which have similar lengths."""
        start = sum(self.sizes[:number])
        return padded_batch(self.inputs[start : start + self.sizes[number]])

    def loss_parts(self, outputs: Tensor, samples: range) -> Iterator[Tensor]:
        """Yields the parts of these rows' loss."""
        return self.loss.parts(outputs, self.rows, samples)


class EmbeddingSamples(Concatenation, JointSamples):
    """The records of some files, one file after another."""

    def __init__(self, files: Sequence[Any], loss: EmbeddingLoss) -> None:
        super().__init__(files)
        self._files, self._loss = files, loss

    def batch(self, indices: np.ndarray) -> dict[str, Any]:
        """Returns the rows as they are shown to the user: each one's `record`, and its tokens in `lengths`."""
        records = self._records(indices)
        texts = (record if self._loss.kind == "contrastive" else record[:2] for record in records)
        return {"record": records, "lengths": [sum(map(len, own)) for own in texts]}

    def joint_batch(self, indices: np.ndarray, micro_batches: int) -> TextBatch:
        """Returns the rows' distinct inputs in micro-batches that have about equally many tokens."""
        records, has_scores = self._records(indices), self._loss.kind != "contrastive"
        negatives = [[] if has_scores else record[2:] for record in records]
        # The two sides are kept apart, so that a text which is paired with itself gets two dropout masks.
        firsts, first = distinct([record[0] for record in records])
        others, second = distinct(
            [record[1] for record in records] + [ids for own in negatives for ids in own]
        )
        inputs = firsts + others
        lengths = np.array([len(ids) for ids in inputs])
        order = np.argsort(-lengths, kind="stable")
        place = np.argsort(order)
        second, negative = np.split(place[len(firsts) + second], [len(records)])
        rows = Rows(
            first=place[first],
            second=second,
            negatives=negative,
            owners=np.repeat(np.arange(len(records)), [len(own) for own in negatives]),
            same_as=distinct(inputs)[1][order],
            scores=np.array([record[2].view(np.float32)[0] for record in records if has_scores], np.float32),
        )
        return TextBatch(
            [inputs[number] for number in order], _sizes(lengths[order], micro_batches), rows, self._loss
        )

    def _records(self, indices: np.ndarray) -> list[Record]:
        return [self._files[file][index] for file, index in zip(*self.locate(indices), strict=True)]


def _sizes(lengths: np.ndarray, count: int) -> list[int]:
    """Returns how many inputs each of so many micro-batches takes in turn. Any that get none come last."""
    middles = np.cumsum(lengths) - lengths / 2
    sizes = np.bincount((middles * count / lengths.sum()).astype(np.int64), minlength=count).tolist()
    return sorted(sizes, key=lambda size: size == 0)
