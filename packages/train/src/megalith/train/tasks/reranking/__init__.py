"""Rerankers, or cross-encoders, which read a query together with a document and score the document's relevance."""

from megalith.train.config.registry import TaskContents

CONTENTS = TaskContents(
    settings="settings:RerankingData",
    task="task:RerankingTask",
    test_jobs=["test:RerankingTest"],
    predict_jobs=["predict:RerankingPrediction"],
)
