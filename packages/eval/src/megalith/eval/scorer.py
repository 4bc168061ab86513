"""Chooses a metric from its name and settings, and scores texts that are in memory."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any, cast

from megalith.eval.errors import EvalError, UnusablePrediction
from megalith.eval.metrics.base import Judge, ListText, Metric
from megalith.eval.metrics.best_threshold import BestThreshold, ScoredAnswer
from megalith.eval.metrics.binary_f1 import BinaryF1
from megalith.eval.metrics.bleu import SacreBleu
from megalith.eval.metrics.classification import AVERAGES, Classification
from megalith.eval.metrics.correlation import Correlation
from megalith.eval.metrics.entities import EntityF1, join_tags, split_tags
from megalith.eval.metrics.label_sets import LabelSets
from megalith.eval.metrics.normalization import NORMALIZERS
from megalith.eval.metrics.retrieval import RETRIEVAL_METRICS, Retrieval
from megalith.eval.metrics.rouge import ROUGES, Rouge
from megalith.eval.metrics.squad import SQUAD_VERSIONS, Squad
from megalith.eval.metrics.string_match import StringMatch

logger = logging.getLogger(__name__)

_CLASSES = ("num_classes", "class_labels", "labels_are_strings")
_MOST_CLASSES = 1 << 20

_METRICS_WITHOUT_SETTINGS: dict[str, Callable[[], Metric[Any]]] = {
    "exact_string_match": StringMatch,
    **{name: partial(Correlation, name) for name in ("pearson_corr_coef", "spearman_corr_coef")},
    "entity_f1": EntityF1,
    **{name: partial(Retrieval, name) for name in RETRIEVAL_METRICS},
    **{name: partial(SacreBleu, name) for name in ("bleu", "chrf")},
    **{name: partial(Rouge, name) for name in ("rouge", *ROUGES)},
}
# The settings that have a meaning for each metric.
SETTINGS: dict[str, tuple[str, ...]] = {
    "squad": ("language", "squad_version"),
    "exact_string_match": (),
    "accuracy": ("average", *_CLASSES),
    "f1": ("average", "positive_class", *_CLASSES),
    "micro_f1": ("class_labels",),
    "binary_f1": ("positive_class", *_CLASSES),
    "average_precision": ("average", *_CLASSES),
    "matthews_corr_coef": _CLASSES,
    **dict.fromkeys(_METRICS_WITHOUT_SETTINGS, ()),
}
METRICS = tuple(SETTINGS)

Texts = Sequence[str | Sequence[str]]


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    """Raises unless an argument's value is one of the choices."""
    if value not in tuple(choices):
        raise EvalError(f"{argument} must be one of {', '.join(map(repr, choices))}, not {value!r}")


class Scorer:
    """Scores predictions with one metric. Its settings are checked when it is made.

    `keys` names the headline entries of `score`: the last is the one to monitor, and most metrics have only `name`.
    `higher_is_better` gives their direction. With no `language`, each answer's script decides how it is split.
    With `counts_unknown`, `score` also has `unknown_predictions`: those that are no class, number or tags.
    `class_labels` implies `labels_are_strings`. With no classes declared, those among the labels are used.
    `positive_class` is for binary_f1, which is also f1 with the `average` binary.
    With `best_threshold`, squad's keys end in best_exact and best_f1, and `score` takes no-answer scores.
    """

    def __init__(
        self,
        name: str = "squad",
        *,
        language: str | None = None,
        squad_version: str = "2.0",
        average: str | None = None,
        num_classes: int | None = None,
        class_labels: Sequence[str] | None = None,
        labels_are_strings: bool = False,
        positive_class: str | int | None = None,
        best_threshold: bool = False,
    ) -> None:
        check_choice("name", name, METRICS)
        if language is not None:
            check_choice("language", language, NORMALIZERS)
        check_choice("squad_version", squad_version, SQUAD_VERSIONS)
        if average is not None:
            check_choice("average", average, AVERAGES)
        if average == "binary" and name in ("accuracy", "average_precision"):
            raise EvalError(f"the average binary is for f1; for {name} give micro, macro or weighted")
        is_binary = name == "binary_f1" or (name, average) == ("f1", "binary")
        if positive_class is not None and not is_binary:
            raise EvalError("positive_class is for binary F1; set the metric (--metric) to binary_f1")
        if best_threshold and (name, squad_version) != ("squad", "2.0"):
            raise EvalError("best_threshold is for the metric squad, by the rules of v2.0; leave it out")

        # NeMo's configs set average: micro and labels_are_strings for every metric, so those pass quietly.
        changed = {
            "language": language not in (None, "en"),
            "squad_version": squad_version != "2.0",
            "average": average not in (None, "micro", "binary" if is_binary else None),
            "num_classes": num_classes is not None,
            "class_labels": class_labels is not None,
        }
        for setting, is_changed in changed.items():
            if is_changed and setting not in SETTINGS[name]:
                logger.warning("%s has no effect on the metric %s.", setting, name)

        # A file whose rows have several labels is scored by this metric instead.
        takes_sets = (
            name == "micro_f1" or (name, average) == ("accuracy", None) or (name == "f1" and not is_binary)
        )
        self._set_metric = LabelSets(name, average, class_labels) if takes_sets else None
        self._metric: Metric[Any]
        if self._set_metric and name == "micro_f1":
            self._metric = self._set_metric
        elif name == "squad":
            squad = Squad(language, squad_version)
            self._metric = BestThreshold(squad) if best_threshold else squad
        elif name in _METRICS_WITHOUT_SETTINGS:
            self._metric = _METRICS_WITHOUT_SETTINGS[name]()
        else:
            _check_num_classes(num_classes)
            if is_binary:
                positive = None if positive_class is None else str(positive_class)
                self._metric = BinaryF1(name, positive, num_classes, class_labels, labels_are_strings)
            else:
                self._metric = Classification(name, average, num_classes, class_labels, labels_are_strings)
        self.name = name
        self.keys = self._metric.keys
        self.counts_unknown = not self._metric.reads_text
        self.higher_is_better: bool = self._metric.higher_is_better

    def check_labels(self, labels: Texts, where: str) -> None:
        """Raises for labels that cannot be scored. `labels` are the lines of the file `where`."""
        tally = _tally(self._metric.outcome, repeat(None), self._references(labels), f"{where}, line")
        try:
            self._metric.check_labels(tally)
        except EvalError as error:
            raise EvalError(f"{where}: {error}") from None

    def score(
        self,
        predictions: Texts,
        labels: Texts,
        *,
        no_answer_scores: Sequence[float] | None = None,
        best_spans: Sequence[str] | None = None,
    ) -> dict[str, float]:
        """Returns the scores named by `keys`, `total`, and the metric's further counts. All are finite.

        A label is one text, or a list of acceptable texts; an empty list marks an unanswerable question.
        For entity_f1, a prediction or a label is a list of tags, or one text with spaces between them.
        For micro_f1, each is a list of labels, which may be empty.
        For ndcg@10 and its like, a prediction lists documents, best first, and a label the relevant ones.
        `best_spans` are the answers before any threshold, where `predictions` have been through one.
        No prediction raises an error, however bad, so that a weak model cannot end its own training.
        """
        if isinstance(self._metric, BestThreshold):
            predictions = _scored_answers(self._texts(predictions), no_answer_scores, best_spans)
        elif no_answer_scores is not None or best_spans is not None:
            raise EvalError('no_answer_scores and best_spans need Scorer("squad", best_threshold=True)')
        tally = self._tally_pairs(predictions, labels)
        for warning in self._metric.warnings(tally):
            logger.warning("%s", warning)
        return self._metric.summarize(tally)

    def per_class(self, predictions: Texts, labels: Texts) -> dict[str, dict[str, float]]:
        """Returns the `precision`, `recall`, `f1` and `support` of each class or entity type that occurs."""
        return class_report(self._metric, self._tally_pairs(predictions, labels))

    def _references(self, labels: Texts) -> list[Sequence[str]]:
        """Returns each label as a list of acceptable texts, or of tags."""
        split = split_tags if self._metric.reads_tags else lambda label: (label,)
        return [split(label) if isinstance(label, str) else label for label in labels]

    def _texts(self, predictions: Texts) -> list[str]:
        """Returns each prediction as one text."""
        if self._metric.reads_tags:
            return [each if isinstance(each, str | None) else join_tags(each) for each in predictions]
        if isinstance(self._metric, LabelSets | Retrieval):
            return [each if isinstance(each, str | None) else ListText.of(each) for each in predictions]
        return cast(list[str], list(predictions))

    def _tally_pairs(self, predictions: Texts, labels: Texts) -> Counter[Any]:
        """Judges every example, and returns how often each outcome occurs."""
        if isinstance(predictions, str) or isinstance(labels, str):
            raise EvalError("predictions and labels must be lists of texts; put a single text in a list")
        if len(predictions) != len(labels):
            raise EvalError(
                f"there are {len(predictions):,} predictions but {len(labels):,} labels; give one of each "
                "for every example"
            )
        if len(labels) == 0:
            raise EvalError("there are no predictions to score")
        texts, references = self._texts(predictions), self._references(labels)
        metric = self._metric
        if metric.needs_all_labels:
            metric = metric.for_labels(text for own in references for text in own)
        judge: Judge[Any] = metric.outcome
        if not self._metric.reads_text:
            label_tally = _tally(judge, repeat(None), references, "example")
            try:
                judge = metric.judge(texts, label_tally)
            except EvalError as error:
                logger.warning("%s.", error)
        return _tally(judge, texts, references, "example")


def class_report(metric: Metric[Any], tally: Counter[Any]) -> dict[str, dict[str, float]]:
    """Returns each class's scores, and raises if the metric has no classes."""
    counts = metric.class_counts(tally)
    if counts is None:
        raise EvalError(
            "--per-class needs a metric with classes, such as accuracy, f1, micro_f1 or entity_f1"
        )
    return counts.report()


def _check_num_classes(num_classes: int | None) -> None:
    if num_classes is not None and (
        not isinstance(num_classes, int) or not 2 <= num_classes <= _MOST_CLASSES
    ):
        raise EvalError(
            f"num_classes must be an integer of at least 2 and at most {_MOST_CLASSES:,}, not {num_classes!r}"
        )


def _scored_answers(
    texts: list[str], scores: Sequence[float] | None, spans: Sequence[str] | None
) -> list[str]:
    """Returns the predictions with their no-answer scores and their answers before any threshold."""
    spans = texts if spans is None else spans
    if scores is None or not len(texts) == len(scores) == len(spans):
        raise EvalError(
            "best_threshold needs no_answer_scores, and any best_spans, to have one entry for each of the "
            f"{len(texts):,} predictions"
        )
    # A diverged model's NaN cannot be sorted, and no result may be infinite.
    most = sys.float_info.max
    finite = [most if math.isnan(score) else max(-most, min(float(score), most)) for score in scores]
    return [
        text if text is None else ScoredAnswer.of(text, spans[i], finite[i], i)
        for i, text in enumerate(texts)
    ]


def _tally(
    judge: Judge[Any], predictions: Iterable[str | None], labels: Iterable[Sequence[str]], unit: str
) -> Counter[Any]:
    """Counts the examples' outcomes. `unit` is what a message calls an example, before its number."""
    tally: Counter[Any] = Counter()
    unusable: list[str] = []
    for number, (prediction, references) in enumerate(zip(predictions, labels, strict=False), 1):
        try:
            tally[judge(prediction, references)] += 1
        except UnusablePrediction as error:
            unusable.append(f"{unit} {number}: {error}")
            tally[judge(None, references)] += 1
        except EvalError as error:
            raise EvalError(f"{unit} {number}: {error}") from None
    if unusable:
        logger.warning(
            "%s of %s predictions count as unknown. The first is %s.",
            f"{len(unusable):,}",
            f"{tally.total():,}",
            unusable[0],
        )
    return tally
