"""Classification with any number of labels for a row: each has a sigmoid, and those above a threshold are predicted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megalith.eval import joined_labels
from megalith.models import HeadConfig
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.evaluation import Runner
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.classification.metrics import multi_label_metrics
from megalith.train.tasks.classification.processor import ClassificationProcessor, Ranking
from megalith.train.tasks.labelled.evaluation import HeadEvaluation
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.processor import HeadMetrics, Processor
from megalith.train.tasks.labelled.token_rows import LabelLayout
from megalith.train.tasks.shared.scored_sets import ScoredSet

# Validation chooses among these. Round values keep the choice the same where a layout changes the last digits.
_THRESHOLDS = np.arange(1, 100) / 100


@dataclass(frozen=True)
class MultiLabelProcessor(ClassificationProcessor):
    """Gives each text, or pair of texts, one row and a set of labels, which may be empty."""

    def __post_init__(self) -> None:
        if not 0 < self.threshold < 1:
            raise TrainError(f"--threshold is {self.threshold}; give a probability between 0 and 1.")

    @classmethod
    def serves(cls, head: HeadConfig | None) -> bool:
        """Returns whether the head is a multi-label one."""
        return head is not None and head.multi_label

    @property
    def threshold(self) -> float:
        """Returns the probability above which a label is predicted."""
        return self.head.threshold if self.form.threshold is None else self.form.threshold

    @property
    def label_layout(self) -> LabelLayout:
        """Returns any number of class numbers for each row."""
        return LabelLayout(classes=len(self.head.labels))

    def unlabelled_marks(self, counts: Mapping[str, int], class_names: Mapping[str, str]) -> set[str]:
        """Returns no label, since a row without labels is an example like any other."""
        return set()

    def targets_of(self, example: Example) -> list[int]:
        """Returns the numbers of the example's labels, in order. Raises for one that the head lacks."""
        if example.label is None:
            return []
        is_unknown = isinstance(example.label, str) and self.label_index.find(example.label) is None
        if is_unknown and joined_labels([example.label, *self.head.labels]) == example.label:
            raise example.error(
                f"the label {example.label[:60]!r} seems to be several labels. Say what stands between them with "
                f"{self.form.option('label_separator')}."
            )
        return sorted({self.class_number(example, label) for label in self.labels_of(example)})

    def reduce(self, logits: np.ndarray) -> list[Ranking]:
        """Returns a `Ranking` for each row, of the labels that it reports or that a threshold may let through."""
        probabilities = np.nan_to_num(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))
        lowest = min(self.threshold, _THRESHOLDS[0]) if self.form.is_training else self.threshold
        return [
            Ranking.of(row, max(self.reported_classes, int((row > lowest).sum()))) for row in probabilities
        ]

    def decide(self, ranking: Ranking) -> Prediction:
        """Returns the labels above the threshold as `pred`, in the head's order, and their probabilities as `score`."""
        is_predicted = ranking.probabilities > self.threshold
        chosen = sorted(zip(*(column[is_predicted].tolist() for column in ranking), strict=True))
        return {
            "pred": [self.head.labels[number] for number, _ in chosen],
            "score": [score for _, score in chosen],
        }

    def true_label(self, example: Example) -> list[str]:
        """Returns the example's labels as the head spells them."""
        return [self.head.labels[number] for number in self.targets_of(example)]

    def metrics(self, examples: Sequence[Example], metric: MetricConfig | None) -> HeadMetrics:
        """Returns micro and macro F1."""
        return multi_label_metrics(self.head, metric)


@dataclass
class Threshold:
    """The threshold that a run's evaluations share, and that is stored with its model."""

    value: float


class MultiLabelEvaluation(HeadEvaluation):
    """Scores sets of labels at the run's threshold. If it `chooses`, it first sets that to its own best."""

    def __init__(
        self,
        processor: Processor,
        scored: ScoredSet,
        examples: list[Example],
        stored_format: str,
        threshold: Threshold,
        *,
        chooses: bool,
    ) -> None:
        super().__init__(processor, scored, examples, stored_format)
        self._threshold, self._chooses = threshold, chooses
        self.metrics = {**self.metrics, **({"threshold": "max"} if chooses else {})}

    def score(self, runner: Runner) -> dict[str, float]:
        """Returns the scores, and gives every rank any threshold that the first has chosen."""
        scores = super().score(runner)
        self._threshold.value = scores.get("threshold", self._threshold.value)
        return scores

    def score_rows(self, outputs: Sequence[Any]) -> dict[str, float]:
        """Returns the scores at the run's threshold or else at the best, which is then among them."""
        processor, value = self._processor, self._threshold.value
        assert isinstance(processor, MultiLabelProcessor)
        if self._chooses:
            value = best_threshold(outputs, [processor.targets_of(example) for example in self.examples])
        self._processor = replace(processor, form=replace(processor.form, threshold=value))
        return super().score_rows(outputs) | ({"threshold": value} if self._chooses else {})


def best_threshold(rankings: Sequence[Ranking], targets: Sequence[Sequence[int]]) -> float:
    """Returns the threshold with the highest micro F1, and of equal ones that which is nearest to 0.5."""
    predicted, hits = np.zeros((2, len(_THRESHOLDS) + 1))
    for (classes, probabilities), wanted in zip(rankings, targets, strict=True):
        levels = np.searchsorted(_THRESHOLDS, probabilities)  # How many thresholds each is above.
        np.add.at(predicted, levels, 1)
        np.add.at(hits, levels[np.isin(classes, wanted)], 1)
    predicted, hits = (counts[:0:-1].cumsum()[::-1] for counts in (predicted, hits))
    f1 = 2 * hits / (predicted + sum(map(len, targets))).clip(1)
    return float(min(_THRESHOLDS[f1 == f1.max()], key=lambda threshold: abs(threshold - 0.5)))
