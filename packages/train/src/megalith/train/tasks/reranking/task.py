"""Trains a reranker by binary cross-entropy, on queries with their documents or on scored pairs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from megalith.indexed_data import Concatenation, RecordWriter
from megalith.models import FinalStates, ModelConfig, RerankerConfig, task_head
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Rows, TrainingData
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.objective import Objective, Positions
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.labelled.token_rows import StoredRows
from megalith.train.tasks.reranking.pairs import LABELS, PairEncoder, check_candidates, no_negatives_error
from megalith.train.tasks.retrieval.examples import Query, ScoredPair, merge_queries
from megalith.train.tasks.retrieval.scoring import RetrievalEvaluation
from megalith.train.tasks.retrieval.task import RetrievalTask
from megalith.train.tasks.shared.scored_sets import ScoredSet
from megalith.train.tasks.shared.showing import marked

_NEGATIVES = "`data.columns.negatives`"


class BinaryCrossEntropy(Objective):
    """The loss of one logit for each pair. A label is divided by `highest_score`, to lie between 0 and 1."""

    losses = ("task_loss",)

    def __init__(self, highest_score: float) -> None:
        self._highest_score = highest_score

    def prepare(
        self, batch: Mapping[str, Any], positions: Positions
    ) -> tuple[Mapping[str, Any], Mapping[str, int]]:
        """Returns no inputs of its own, and the number of pairs."""
        return {}, {"task_loss": len(batch["lengths"])}

    def __call__(self, states: FinalStates, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the summed loss. A filler row has the label NaN, and adds nothing."""
        targets = (states.labels.nan_to_num() / self._highest_score).clamp(0, 1)
        each = F.binary_cross_entropy_with_logits(states.head_logits()[:, 0], targets, reduction="none")
        return {"task_loss": each.where(~states.labels.isnan(), 0).sum()}


class RerankingEvaluation(RetrievalEvaluation):
    """Ranks each query's own documents, or correlates the pairs' scores with their labels."""

    def __init__(self, scored: ScoredSet, examples: list[Any], encoder: PairEncoder) -> None:
        self._examples = merge_queries(examples) if isinstance(examples[0], Query) else examples
        check_candidates(self._examples, scored.file, _NEGATIVES)
        self._encoder, self._rows = encoder, encoder.rows(self._examples)
        super().__init__(self._rows, scored, examples, encoder.max_length)

    def settle(self, config: RunConfig, part: Part) -> None:
        """Chooses the rows. A limit counts queries, so that none is ranked on only some of its documents."""
        super().settle(config, part)
        limits = config.validation
        self._examples = self._examples[
            : limits.count(part, len(self._examples), self.global_size, limits.drop_last)
        ]
        self.indices = self._rows.longest_first(sum(len(example.texts) - 1 for example in self._examples))

    def predictions(self, outputs: Sequence[Tensor]) -> tuple[Sequence[Any], list[Prediction]]:
        """Returns the examples with their rows, given the logits of each micro-batch."""
        logits = np.concatenate(outputs)[np.argsort(self.indices), 0]
        return self._examples, self._encoder.predictions(self._examples, logits)


class RerankingTask(RetrievalTask):
    """Trains a reranker on pairs of a query and a document. A positive's label is 1, and a negative's 0."""

    def with_head(self, model: ModelConfig) -> ModelConfig:
        """Returns the model with its own head for one number, or a new one, marked as a reranker's."""
        head = getattr(model, "head", None)
        head = head if head and head.kind == "regression" else task_head(model, "regression")
        self.sample_length = self.max_length(model, head.reranker)
        reranker = (head.reranker or RerankerConfig()).model_copy(update={"max_length": self.sample_length})
        model = model.model_copy(update={"head": head.model_copy(update={"reranker": reranker})})
        assert self.tokenizer is not None
        self._encoder = PairEncoder(model, self.tokenizer)
        return model

    def write_examples(self, examples: Sequence[Any], writer: RecordWriter) -> tuple[int, int]:
        """Writes a record for each pair. Raises for a score below 0."""
        for pair in (one for one in examples if isinstance(one, ScoredPair) and one.score < 0):
            raise TrainError(
                f"{pair.place}: the score is {pair.score:g}, and a reranker's start at 0. Rescale them."
            )
        rows = self._encoder.rows(examples)
        rows.write(writer)
        return len(rows), rows.long_examples

    def model(self) -> ModelSpec:
        """Returns the model with its head, and binary cross-entropy as its loss."""
        return TransformerSpec(
            self.model_config, BinaryCrossEntropy(max(1, self.score_range()[1]) if self.is_scored else 1)
        )

    def training_data(self) -> TrainingData:
        """Returns the pairs of all training files. Raises if all of them have the same label."""
        files = ", ".join(self.data.train.files)
        if self.data.hard_negatives == 0:
            raise TrainError(
                "`data.hard_negatives` is 0, which leaves a reranker nothing to tell apart; raise it."
            )
        if self.is_scored and len(set(self.score_range())) == 1:
            raise TrainError(
                f"every pair in {files} has the same score, from which nothing can be learnt. Add others."
            )
        if not (self.is_scored or self.total("negatives")):
            raise no_negatives_error(files, _NEGATIVES)
        rows = Concatenation([StoredRows(records, LABELS) for records in self.records])
        return Rows(rows, self.config, self.data_files(), shaped_by=["data.hard_negatives"])

    def evaluation(self, scored: ScoredSet, examples: list[Any]) -> Evaluation:
        """Returns the evaluation of a file, which may be of another kind than the training files."""
        return RerankingEvaluation(scored, examples, self._encoder)

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        """Yields the pair's text, followed by its label."""
        ids = sample["tokens"][: sample["lengths"]]
        assert self.tokenizer is not None
        yield f"{marked(self.tokenizer, ids, [False] * len(ids))} → ⟦{sample['labels']:g}⟧"
