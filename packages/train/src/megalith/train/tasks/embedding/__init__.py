"""Embedding models, which give each text a vector for search and for similarity."""

from megalith.train.config.registry import CommandOption, TaskContents

_CORPUS = CommandOption(
    "corpus",
    "Embeddings: documents to search, one a line or in a table.",
    metavar="FILE...",
    multiple=True,
    is_input_file=True,
)
_CORPUS_COLUMN = CommandOption(
    "corpus_column", "Embeddings: the column of the documents in --corpus.", metavar="NAME"
)
_WIDTH = CommandOption(
    "width", "Embeddings: keep only this many of each vector's first numbers.", int, minimum=1
)
_PROMPT = CommandOption(
    "prompt",
    "Embeddings: which of the model's prompts to use: query, document or its own name.",
    metavar="NAME",
)

CONTENTS = TaskContents(
    settings="settings:EmbeddingData",
    task="task:EmbeddingTask",
    test_jobs=["test:EmbeddingTest"],
    predict_jobs=["predict:EmbeddingPrediction"],
    test_options=[_CORPUS, _CORPUS_COLUMN, _WIDTH],
    predict_options=[_CORPUS, _CORPUS_COLUMN, _WIDTH, _PROMPT],
)
