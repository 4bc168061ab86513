"""Recall, mean reciprocal rank and nDCG of ranked documents, each of which is relevant or not."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from megalith.eval._common.cells import parse_cell
from megalith.eval._common.errors import raised_as
from megalith.eval.errors import EvalError
from megalith.eval.metrics.base import ListText, Metric

RETRIEVAL_DEPTH = 10
"""How many of the best-ranked documents count."""
RETRIEVAL_METRICS = ("ndcg@10", "mrr@10", "recall@10")


class Hits(NamedTuple):
    """The ranks, from 1, at which a query's relevant documents were found, and how many it has."""

    ranks: tuple[int, ...]
    relevant: int
    is_missing: bool = False


class Retrieval(Metric[Hits]):
    """Scores a prediction that lists documents, best first, against a label that lists the relevant ones.

    A document is its text or its id. All three scores are given, with the one called `name` last.
    """

    reads_text = False

    def __init__(self, name: str) -> None:
        self.keys = (*(key for key in RETRIEVAL_METRICS if key != name), name)

    def outcome(self, prediction: str | None, references: Sequence[str]) -> Hits:
        """Finds one query's relevant documents in its ranking. One that is listed again earns nothing more."""
        relevant = set(references)
        if not relevant:
            raise EvalError("the query has no relevant document; give it one, or remove the example")
        if prediction is None:
            return Hits((), len(relevant), is_missing=True)
        best = _documents_in(prediction)[:RETRIEVAL_DEPTH]
        return Hits(
            tuple(sorted(best.index(found) + 1 for found in relevant.intersection(best))), len(relevant)
        )

    def summarize(self, tally: Mapping[Hits, int]) -> dict[str, float]:
        """Returns the mean of each score over the queries, and their number."""
        total, missing = sum(tally.values()), sum(count for hits, count in tally.items() if hits.is_missing)
        scored = [(self.example_scores(hits), count) for hits, count in tally.items()]
        means = {
            key: math.fsum(own[key] * count for own, count in scored) / total for key in RETRIEVAL_METRICS
        }
        return means | {"total": total, "unknown_predictions": missing}

    def example_scores(self, outcome: Hits) -> dict[str, float]:
        """Returns one query's nDCG, reciprocal rank and recall."""
        ranks, relevant, _ = outcome
        ideal = _gain(range(1, min(relevant, RETRIEVAL_DEPTH) + 1))
        scores = _gain(ranks) / ideal, 1 / ranks[0] if ranks else 0.0, len(ranks) / relevant
        return dict(zip(RETRIEVAL_METRICS, scores, strict=True))

    def error(self, outcome: Hits) -> float:
        """Returns how far the query's score is below 1."""
        return 1 - self.example_scores(outcome)[self.keys[-1]]


def _documents_in(prediction: str) -> list[str]:
    """Returns the documents of a list, or of a cell that spells one. Any other text is one document."""
    with raised_as(EvalError):
        listed = prediction.items if isinstance(prediction, ListText) else parse_cell(prediction)
    return [prediction] if isinstance(listed, str | dict) else list(map(str, listed))


def _gain(ranks: Iterable[int]) -> float:
    """Returns the discounted cumulative gain of relevant documents at these ranks."""
    return sum(1 / math.log2(rank + 1) for rank in ranks)
