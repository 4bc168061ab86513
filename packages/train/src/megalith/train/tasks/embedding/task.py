"""Trains an embedding model, contrastively on queries and their documents, or on the scores of pairs of texts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from megalith.indexed_data import RecordWriter
from megalith.models import EmbeddingConfig, HeadConfig, ModelConfig
from megalith.train.checkpoint.pretrained import starting_model
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Rows, TrainingData
from megalith.train.interfaces.evaluation import Evaluation
from megalith.train.interfaces.joint_loss import CachedGradient
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.embedding.encoder import TextEncoder
from megalith.train.tasks.embedding.evaluation import EmbeddingEvaluation
from megalith.train.tasks.embedding.losses import EmbeddingLoss
from megalith.train.tasks.embedding.samples import EmbeddingSamples, records_of
from megalith.train.tasks.retrieval.examples import ScoredPair
from megalith.train.tasks.retrieval.task import RetrievalTask
from megalith.train.tasks.shared.scored_sets import ScoredSet
from megalith.train.tasks.shared.showing import marked

_QUERY_SETTINGS = ("query_prompt", "document_prompt", "share_negatives")


class EmbeddingTask(RetrievalTask):
    """The loss compares all rows of the global batch, and is differentiated by gradient caching."""

    def with_head(self, model: ModelConfig) -> ModelConfig:
        """Returns the model with its own embedding head, or a new one, changed as the settings say."""
        data, existing = self.data, getattr(model, "head", None)
        if self.config.init_from and not self.resumed:
            starting_model(self.config).refuse_unread_modules()
        recorded = existing and existing.embedding
        own = recorded or EmbeddingConfig()
        given = {"query": data.query_prompt, "document": data.document_prompt}
        prompts = dict(own.prompts) | {name: text for name, text in given.items() if text is not None}
        if data.document_prompt is not None:  # These are other names for the same prompt.
            prompts |= {name: data.document_prompt for name in ("passage", "corpus") if name in prompts}
        self.sample_length = self.max_length(model, recorded)
        changes = {
            "normalize": own.normalize if data.normalize is None else data.normalize,
            "similarity": "cosine",
            "max_length": self.sample_length,
            "prompts": tuple(prompts.items()),
        }
        pooling = data.pooling or (
            existing.pooling if existing and recorded else "mean" if model.has_encoder else "last"
        )
        head = HeadConfig(kind="embedding", pooling=pooling, embedding=own.model_copy(update=changes))
        model = model.model_copy(update={"head": head})
        assert self.tokenizer is not None
        self._encoder = TextEncoder(model, self.tokenizer)
        return model

    def write_examples(self, examples: Sequence[Any], writer: RecordWriter) -> tuple[int, int]:
        """Writes a record for each pair, or for each positive of each query."""
        encoder = self._encoder
        encoder.texts = encoder.cut_texts = 0
        for record in records_of(examples, encoder):
            writer.add(*record)
        return encoder.texts, encoder.cut_texts

    def model(self) -> ModelSpec:
        """Returns the model with its embedding head."""
        return TransformerSpec(self.model_config, CachedGradient(self._encoder.width))

    def training_data(self) -> TrainingData:
        """Returns the rows of all training files. Raises if the loss would have nothing to compare."""
        self._check_loss()
        scores = self.score_range() if self.is_scored else ()
        return Rows(EmbeddingSamples(self.records, self._loss(scores)), self.config, self.data_files())

    def evaluation(self, scored: ScoredSet, examples: list[Any]) -> Evaluation:
        """Returns the evaluation of a file, which may be of another kind than the training files."""
        scores = [one.score for one in examples if isinstance(one, ScoredPair)]
        trained = self.score_range() if scores and self.is_scored else scores
        return EmbeddingEvaluation(scored, examples, self._encoder, self._loss(trained))

    def describe(self) -> Iterator[str]:
        """Yields lines that describe the data, the pooling, the prompts and the loss."""
        yield from super().describe()
        head, loss = self.model_config.head, self._loss(self.score_range() if self.is_scored else ())  # type: ignore[union-attr]
        settings = self._encoder.settings
        scaled = ", normalised" if settings.normalize else ""
        yield f"Vectors of {self._encoder.width:,} numbers, by {head and head.pooling} pooling{scaled}"
        if prompts := [f"{name} {text!r}" for name, text in settings.prompts if text]:
            yield f"Prompts: {', '.join(prompts)}"
        yield f"The loss is {loss.kind}, at the width{'s' * (len(loss.widths) > 1)} {', '.join(map(str, loss.widths))}"

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        """Yields each of the row's texts, and any score."""
        record = sample["record"]
        roles = (
            ["text", "text_pair"]
            if self.is_scored
            else ["query", "positive", *["negative"] * (len(record) - 2)]
        )
        assert self.tokenizer is not None
        for role, ids in zip(roles, record, strict=False):
            yield f"{role}: {marked(self.tokenizer, ids, [False] * len(ids))}"
        if self.is_scored:
            yield f"score: {record[2].view(np.float32)[0]:g}"

    def _loss(self, scores: Sequence[float]) -> EmbeddingLoss:
        """Returns the loss of pairs that have such scores or, with none, that of queries."""
        data = self.data
        kind = "contrastive" if not scores else "mse" if data.loss == "mse" else "cosent"
        widths = sorted({self._encoder.width, *(data.matryoshka or ())}, reverse=True)
        return EmbeddingLoss(
            kind, widths, data.temperature, data.share_negatives, max([1.0, *map(abs, scores)])
        )

    def _check_loss(self) -> None:
        """Raises if the loss or its settings do not suit the data, or if there is nothing for it to compare."""
        data, file = self.data, self.data.train.files[0]
        if data.loss and (data.loss != "contrastive") != self.is_scored:
            kind = "scored pairs" if self.is_scored else "queries with documents, and no scores"
            raise TrainError(f"`data.loss` is {data.loss}, but {file} has {kind}; leave it out.")
        if (widest := max(data.matryoshka or [0])) > self._encoder.width:
            raise TrainError(
                f"`data.matryoshka` has {widest}, but the vectors have {self._encoder.width} numbers; remove it."
            )
        if self.is_scored:
            try:
                data.refuse_changed(
                    "data", _QUERY_SETTINGS, f"is for queries, and {file} has scored pairs; remove it."
                )
            except ValueError as error:
                raise TrainError(str(error)) from None
            if len(set(self.score_range())) == 1:
                raise TrainError(
                    f"every pair in {file} has the same score, from which nothing can be learnt. If all of them belong "
                    "together, name their columns as `data.columns.query` and `data.columns.positive`."
                )
        has_rivals = data.loss == "mse" or self.total("negatives")
        if not has_rivals and 1 in (self.config.batch.global_size, sum(map(len, self.records))):
            raise TrainError(
                "a batch has one row, and the loss compares the rows of a batch; raise `batch.global_size`, and give "
                "several rows."
            )
