"""Scores an embedding model during training, by retrieval or by similarity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.embedding.encoder import TextEncoder
from megalith.train.tasks.embedding.losses import EmbeddingLoss
from megalith.train.tasks.embedding.samples import EmbeddingSamples, one_row_for_each_positive, records_of
from megalith.train.tasks.embedding.search import rank
from megalith.train.tasks.retrieval.examples import Query, merge_queries
from megalith.train.tasks.retrieval.scoring import RetrievalEvaluation, pair_row
from megalith.train.tasks.shared.scored_sets import ScoredSet


class EmbeddingEvaluation(RetrievalEvaluation):
    """Ranks each query against all of a file's documents, or correlates its pairs' similarities with their scores."""

    source: EmbeddingSamples

    def __init__(
        self, scored: ScoredSet, examples: list[Any], encoder: TextEncoder, loss: EmbeddingLoss
    ) -> None:
        self._encoder, self._has_queries = encoder, isinstance(examples[0], Query)
        self._rows = one_row_for_each_positive(examples) if self._has_queries else examples
        # The loss compares the rows of a batch, and so depends on how many those are.
        source = EmbeddingSamples([records_of(examples, encoder)], loss)
        super().__init__(source, scored, examples, (loss, scored.global_size))

    def predictions(self, outputs: Sequence[Tensor]) -> tuple[Sequence[Any], list[Prediction]]:
        """Returns the examples with their rows, given the vectors of each micro-batch."""
        rows, vectors = [self._rows[index] for index in self.indices], torch.cat(list(outputs))
        numbers = self._vector_numbers()
        if not self._has_queries:
            scores = self._encoder.compare_neighbours(vectors[np.concatenate(numbers)])
            return rows, [pair_row(row.texts, score) for row, score in zip(rows, scores, strict=True)]
        queries, documents = {}, dict[str, int]()
        for row, own in zip(rows, numbers, strict=True):
            queries[row.text] = own[0]
            documents.update(zip(row.texts[1:], own[1:], strict=True))
        query_vectors, document_vectors = (
            self._encoder.for_comparing(vectors[list(side.values())]) for side in (queries, documents)
        )
        return merge_queries(rows), rank(list(queries), query_vectors, documents, [document_vectors])

    def _vector_numbers(self) -> list[list[int]]:
        """Returns, for each row, the number of each of its texts among the vectors of all batches."""
        numbers, start = [], 0
        for indices in np.split(self.indices, range(self.global_size, len(self.indices), self.global_size)):
            batch = self.source.joint_batch(indices, 1)
            own = (start + np.stack([batch.rows.first, batch.rows.second], 1)).tolist()
            for row, negative in zip(batch.rows.owners, batch.rows.negatives.tolist(), strict=True):
                own[row].append(start + negative)
            numbers += own
            start += len(batch.inputs)
        return numbers
