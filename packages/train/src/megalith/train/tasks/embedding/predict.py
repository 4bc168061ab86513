"""Gives each text its vector, each pair of texts its similarity, or each query its best documents in a corpus."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from megalith.indexed_data import column_names, read_lines, read_squad, read_texts, table_format
from megalith.train._common import usual_columns
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Decoding, Prediction, PredictJob
from megalith.train.tasks.embedding.encoder import TextEncoder
from megalith.train.tasks.embedding.search import Corpus, search
from megalith.train.tasks.embedding.vector_files import KEY, as_json, write_vectors
from megalith.train.tasks.retrieval.columns import DOCUMENT, POSITIVE, QUERY, ColumnChoice
from megalith.train.tasks.retrieval.scoring import pair_row
from megalith.train.tasks.shared.showing import printable

logger = logging.getLogger("megalith.train")


class EmbeddingPrediction(PredictJob):
    """A row has `embedding` for a text, and `pred` for a pair or for a query with --corpus."""

    result_key = KEY

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Offers to serve any embedding model."""
        if not (model.head and model.head.embedding):
            return None
        return Offer(
            Match.UNIQUE,
            "an embedding model",
            ("corpus", "corpus_column", "width", "prompt"),
            ("text", "text_pair"),
        )

    def __init__(self, model: OpenedModel, options: Mapping[str, Any]) -> None:
        super().__init__(model, options)
        self._encoder = TextEncoder(model.config, model.tokenizer, width=options.get("width"))

    def read(self, file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[Any]:
        """Returns a file's lines or a table's texts, or its pairs of texts if it has a `text_pair` or STS-B's form."""
        if not (table_format(file) or columns or header is not None):
            return read_lines(file)
        choice = ColumnChoice.of_command({}, columns, header)
        documents = (*DOCUMENT, *POSITIVE, "contents")
        is_for_documents = self.options.get("prompt") in ("document", "passage")
        others = (*documents, *QUERY) if is_for_documents else (*QUERY, *documents)
        wanted = [choice.column("text", (*usual_columns.TEXT, *others) if choice.has_header else ["0"])]
        second = choice.column("text_pair", usual_columns.TEXT_PAIR)
        has_header = choice.has_header
        may_be_pairs = table_format(file) and not (columns or self.options.keys() - {"width"})
        if may_be_pairs and not header and choice.starts_with_scored_pair(file):
            wanted, has_header = [choice.column("text", ["0"]), choice.column("text_pair", ["1"])], False
        elif table_format(file) == "json" and not columns and "paragraphs" in column_names(file, wanted):
            texts = [str(row.values[is_for_documents]) for row in read_squad(file)]
            return list(dict.fromkeys(texts)) if is_for_documents else texts
        elif "text_pair" in columns or (
            may_be_pairs and has_header and second.find(column_names(file, wanted))
        ):
            wanted.append(second)
        found = read_texts(file, wanted, header=has_header)
        return found[0] if len(found) == 1 else list(zip(*found, strict=True))

    def predict(self, inputs: Sequence[Any], runner: BatchRunner, decoding: Decoding) -> list[Prediction]:
        """Returns a row for each text, pair of texts or query."""
        if self._gives_vectors(inputs):
            vectors = (vector for chunk in self._vectors(inputs, runner) for vector in chunk.tolist())
            return [{"input": text, KEY: vector} for text, vector in zip(inputs, vectors, strict=True)]
        corpus = Corpus((), self.options.get("corpus", ()), self.options.get("corpus_column"))
        if "prompt" in self.options:
            raise TrainError(
                "--prompt is for vectors; pairs and --corpus choose their own prompts. Leave it out."
            )
        if all(isinstance(text, str) for text in inputs):
            rows = search(runner, self._encoder, inputs, corpus)
        elif "corpus" not in self.options and all(map(_is_pair, inputs)):
            rows = list(map(pair_row, inputs, self._encoder.similarities(runner, inputs)))
        else:
            raise TrainError(
                "an embedding model reads single texts or, without --corpus, pairs; give one kind."
            )
        self._encoder.warn_of_cuts(runner)
        return rows

    def write(
        self, inputs: Sequence[Any], runner: BatchRunner, decoding: Decoding, file: IO[bytes], suffix: str
    ) -> None:
        """Writes vectors as they are made, as JSON Lines, .npy or .parquet. Anything else is JSON Lines."""
        if self._gives_vectors(inputs):
            write_vectors(file, suffix, inputs, self._vectors(inputs, runner), self._encoder.width)
        else:
            super().write(inputs, runner, decoding, file, suffix)

    def result(self, row: Prediction) -> Any:
        """Returns a row's vector, similarity or documents."""
        return row[KEY if KEY in row else "pred"]

    def as_text(self, row: Prediction) -> str:
        """Returns a vector as JSON, a similarity, or a line for each document with its score."""
        if "scores" in row:
            found = zip(row["scores"], row["pred"], strict=True)
            return "\n".join(f"{score or 0:.4f}  {printable(text)}" for score, text in found)
        return as_json(np.array(row[KEY])) if KEY in row else str(row["pred"])

    def _gives_vectors(self, inputs: Sequence[Any]) -> bool:
        """Returns whether the inputs ask for vectors: they are single texts, and there is no corpus to search."""
        return not self.options.keys() & {"corpus", "corpus_column"} and all(
            isinstance(text, str) for text in inputs
        )

    def _vectors(self, texts: Sequence[str], runner: BatchRunner) -> Iterator[np.ndarray]:
        yield from (vectors.numpy() for vectors in self._encoder.vectors(runner, texts, self._prompt()))
        self._encoder.warn_of_cuts(runner)

    def _prompt(self) -> str:
        """Returns the prompt that --prompt names, or else the model's default, as sentence-transformers does."""
        settings, name = self._encoder.settings, self.options.get("prompt")
        prompts = dict(settings.prompts)
        if name in ("query", "document"):
            return settings.prompt_for(name)
        if name is not None and name not in prompts:
            known = ", ".join(dict.fromkeys(["query", "document", *prompts]))
            raise TrainError(
                f"--prompt is {name}, and the model has no prompt of that name; use one of {known}."
            )
        if name is None and settings.default_prompt is None and any(prompts.values()):
            logger.warning(
                "The model has prompts, and none is used. For search, add --prompt query or --prompt document."
            )
        return self._encoder.default_prompt if name is None else prompts[name]


def _is_pair(value: Any) -> bool:
    return (
        isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)
    )
