"""The losses of embedding models, each over all the vectors of a global batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# The most similarities of queries and documents that are held at once.
_SCORES_AT_ONCE = 1 << 22


class Rows(NamedTuple):
    """A global batch's rows. Each text is given by its number among the batch's vectors."""

    first: np.ndarray
    """[rows]: each query, or the first text of each pair."""
    second: np.ndarray
    """[rows]: each positive, or the second text."""
    negatives: np.ndarray
    """[negatives]: the hard negatives of all rows, in the rows' order."""
    owners: np.ndarray
    """[negatives]: the row of each of them."""
    same_as: np.ndarray
    """[vectors]: a number that a query and a document share if they are the same input."""
    scores: np.ndarray
    """[rows]: each pair's score. It is empty for queries."""


@dataclass(frozen=True)
class EmbeddingLoss:
    """A loss on cosines, which is added up over the `widths` to which the vectors are cut."""

    kind: str
    """A value of `data.loss`."""
    widths: Sequence[int]
    temperature: float
    share_negatives: bool = True
    highest_score: float = 1.0
    """mse: the score that stands for a cosine of 1."""

    def parts(self, vectors: Tensor, rows: Rows, own: range) -> Iterator[Tensor]:
        """Yields scalars that add up to the summed loss of the rows in `own`, given [vectors, width]."""
        if self.kind != "contrastive":
            return (self._of_pairs(vectors[:, :width], rows, own) for width in self.widths)
        step = max(1, _SCORES_AT_ONCE // len(vectors))
        chunks = [own[start : start + step] for start in range(0, len(own), step)]
        return (
            self._contrastive(vectors[:, :width], rows, chunk)
            for chunk, width in product(chunks, self.widths)
        )

    def _contrastive(self, vectors: Tensor, rows: Rows, own: range) -> Tensor:
        """Returns the summed cross-entropy of each query's positive among the batch's documents."""
        queries, documents, targets, counts = (
            torch.from_numpy(values).to(vectors.device, non_blocking=True)
            for values in (rows.first[own], *self._candidates(rows, own))
        )
        cosines = F.normalize(F.embedding(queries, vectors)) @ F.normalize(F.embedding(documents, vectors)).T
        return F.cross_entropy(cosines / self.temperature + counts.log(), targets, reduction="sum")

    def _candidates(self, rows: Rows, own: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the distinct documents, each query's positive among them, and [queries, documents] of counts.

        A document counts as often as the batch has it, except that a query's positive counts once. The positives of
        other rows with the same query, and the query's own text, are no negatives and do not count.
        """
        documents, columns = np.unique(np.concatenate([rows.second, rows.negatives]), return_inverse=True)
        positives, negatives = np.split(columns, [len(rows.second)])
        shared = np.bincount(columns if self.share_negatives else positives, minlength=len(documents))
        counts = np.tile(shared.astype(np.float32), (len(own), 1))
        if not self.share_negatives:
            is_own = (rows.owners >= own.start) & (rows.owners < own.stop)
            np.add.at(counts, (rows.owners[is_own] - own.start, negatives[is_own]), 1)
        queries = rows.first[own]
        row, other_row = np.nonzero(queries[:, None] == rows.first)
        counts[row, positives[other_row]] = 0
        counts[rows.same_as[queries][:, None] == rows.same_as[documents]] = 0
        counts[np.arange(len(own)), positives[own]] = 1
        return documents, positives[own], counts

    def _of_pairs(self, vectors: Tensor, rows: Rows, own: range) -> Tensor:
        """Returns the share of the rows in `own` of a loss on scored pairs."""
        order = np.argsort(rows.scores, kind="stable") if self.kind == "cosent" else np.asarray(own)
        first, second, scores = (
            torch.from_numpy(values[order]).to(vectors.device, non_blocking=True)
            for values in (rows.first, rows.second, rows.scores)
        )
        cosines = (F.normalize(F.embedding(first, vectors)) * F.normalize(F.embedding(second, vectors))).sum(
            1
        )
        if self.kind == "mse":
            return F.mse_loss(cosines, scores / self.highest_score, reduction="sum")
        # CoSENT is log(1 + the sum of exp(lower - higher) over all pairs of rows whose scores differ). With the rows
        # sorted by score, each row's sum over the lower ones is a running sum.
        logits, lower_rows = cosines.double() / self.temperature, torch.searchsorted(scores, scores)
        terms = (logits.logcumsumexp(0)[lower_rows - 1] - logits).masked_fill(lower_rows == 0, -torch.inf)
        return F.pad(terms, (0, 1)).logsumexp(0) * len(own)
