"""Tests an embedding model by retrieval or by similarity."""

from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.interfaces.test_job import TestRequest
from megalith.train.tasks.embedding.encoder import TextEncoder
from megalith.train.tasks.embedding.search import Corpus, search
from megalith.train.tasks.retrieval.scoring import TEST_COLUMNS, TEST_OPTIONS, RetrievalTest, pair_row


class EmbeddingTest(RetrievalTest):
    """Ranks each query against all the files' documents and any corpus, or correlates similarities with scores."""

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score any embedding model."""
        if not (model.head and model.head.embedding):
            return None
        return Offer(
            Match.UNIQUE,
            "an embedding model",
            (*TEST_OPTIONS, "corpus", "corpus_column", "width"),
            TEST_COLUMNS,
        )

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        super().__init__(model, request)
        self._encoder = TextEncoder(
            model.config, model.tokenizer, request.max_length, request.options.get("width")
        )
        files, column = request.options.get("corpus", ()), request.options.get("corpus_column")
        if files and self.is_scored:
            raise TrainError(
                f"--corpus is for queries, and {request.files[0]} has scored pairs; leave it out."
            )
        documents = () if self.is_scored else (text for query in self.examples for text in query.texts[1:])
        self._corpus = Corpus(list(dict.fromkeys(documents)), files, column)

    def predictions(self, runner: BatchRunner) -> list[Prediction]:
        """Returns each pair's similarity, or each query's best documents."""
        encoder = self._encoder
        encoder.texts = encoder.cut_texts = 0
        if self.is_scored:
            pairs = [pair.texts for pair in self.examples]
            rows = list(map(pair_row, pairs, encoder.similarities(runner, pairs)))
        else:
            rows = search(runner, encoder, [query.text for query in self.examples], self._corpus)
        encoder.warn_of_cuts(runner)
        return rows
