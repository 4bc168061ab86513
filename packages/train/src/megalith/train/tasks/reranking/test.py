"""Tests a reranker on queries with their documents, or on scored pairs."""

from contextlib import suppress

from megalith.indexed_data import DataError
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.interfaces.test_job import TestRequest
from megalith.train.tasks.reranking.pairs import PairEncoder, check_candidates
from megalith.train.tasks.retrieval.columns import QUERY_ROLES, ColumnChoice
from megalith.train.tasks.retrieval.scoring import TEST_COLUMNS, TEST_OPTIONS, RetrievalTest


class RerankingTest(RetrievalTest):
    """Ranks each query's own documents, or correlates the pairs' scores with their labels."""

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score a reranker, and any other model that gives a pair one number if the files have negatives."""
        head = model.head
        if head is None or head.kind != "regression":
            return None
        is_ranking = head.reranker or request.columns.keys() & QUERY_ROLES or _has_negatives(request)
        return Offer(Match.UNIQUE, "a reranker", TEST_OPTIONS, TEST_COLUMNS) if is_ranking else None

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        super().__init__(model, request)
        check_candidates(self.examples, ", ".join(request.files), "--column negatives=NAME")
        self._encoder = PairEncoder(model.config, model.tokenizer, request.max_length)

    def predictions(self, runner: BatchRunner) -> list[Prediction]:
        """Returns each pair's score, or each query's documents in order."""
        return self._encoder.run(runner, self.examples)


def _has_negatives(request: TestRequest) -> bool:
    """Returns whether the first file's header names a query, a positive and negatives."""
    with suppress(TrainError, DataError):
        return request.header is not False and bool(
            ColumnChoice(header=True).layout(request.files[0]).names.get("negatives")
        )
    return False
