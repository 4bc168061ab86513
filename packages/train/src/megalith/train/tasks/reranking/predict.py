"""Gives each pair of a query and a document its score, or puts each query's documents in order."""

from collections.abc import Mapping, Sequence
from typing import Any

from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Decoding, Prediction, PredictJob
from megalith.train.tasks.reranking.pairs import PairEncoder
from megalith.train.tasks.retrieval.columns import QUERY_ROLES, ColumnChoice
from megalith.train.tasks.retrieval.examples import Query, ScoredPair, read_examples


class RerankingPrediction(PredictJob):
    """An input is a query with one document, whose `pred` is its score, or with a list of them to put in order."""

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Offers to serve any reranker."""
        if not (model.head and model.head.reranker):
            return None
        return Offer(Match.UNIQUE, "a reranker", (), ("text", "text_pair", *QUERY_ROLES, "ignore"))

    def read(self, file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[Any]:
        """Returns a table's pairs or, if any query has several documents, each query with its list of them."""
        choice = ColumnChoice.of_command(self.model.identity, columns, header)
        queries = list(read_examples(file, choice.layout(file, labelled=False), choice))
        if all(len(query.texts) == 2 for query in queries):
            return [query.texts for query in queries]
        return [(query.text, list(query.texts[1:])) for query in queries]

    def predict(self, inputs: Sequence[Any], runner: BatchRunner, decoding: Decoding) -> list[Prediction]:
        """Returns a row for each input."""
        examples = [_example(value, number) for number, value in enumerate(inputs, 1)]
        return PairEncoder(self.model.config, self.model.tokenizer).run(runner, examples)


def _example(value: Any, number: int) -> Query | ScoredPair:
    """Returns an input as a pair of texts or as a query with its documents, and raises if it is neither."""
    match value:
        case [str(query), str(document)]:
            return ScoredPair((query, document), 0, f"input {number}")
        case [str(query), [*documents]] if documents and all(isinstance(text, str) for text in documents):
            return Query(query, tuple(documents))
    raise TrainError(
        f"input {number}: the model reads a pair of texts, or a query with a list of documents; give that."
    )
