"""Scores predicted classes by accuracy and F1, and predicted numbers by correlation."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from megalith.eval import Scorer
from megalith.models import HeadConfig
from megalith.train.config.registry import flag_of
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.labelled.label_index import LabelIndex
from megalith.train.tasks.labelled.processor import ClassReport, HeadMetrics, unsuited_metric_error
from megalith.train.tasks.shared.cells import label_name

_CLASS_METRICS = ("accuracy", "f1", "binary_f1", "matthews_corr_coef", "average_precision")
_CORRELATIONS = ("pearson_corr_coef", "spearman_corr_coef")


def classification_metrics(head: HeadConfig, metric: MetricConfig | None) -> HeadMetrics:
    """Returns accuracy, macro F1 and any further metric for classes, or both correlations for numbers."""
    labels = head.labels
    if metric:
        _check_metric(head, metric)
    if not labels:
        return HeadMetrics(
            _CORRELATIONS, _correlations, f"--metric {metric.name if metric else _CORRELATIONS[0]}"
        )
    metrics = [MetricConfig(name="accuracy"), MetricConfig(name="f1"), *([metric] if metric else [])]
    options = {one.name: _scorer_options(one, labels) for one in metrics}
    keys = [key for name in options for key in _scorer(name, options[name], range(len(labels))).keys]
    main = metric.name if metric else "accuracy"
    return HeadMetrics(
        list(dict.fromkeys(keys)),
        partial(_class_scores, labels, options),
        _eval_options(main, options[main], labels),
        partial(_class_report, labels),
    )


def multi_label_metrics(head: HeadConfig, metric: MetricConfig | None) -> HeadMetrics:
    """Returns micro and macro F1 and, if `metric` asks for it, the share of rows whose whole set is right."""
    suited = ("micro_f1", "f1", "accuracy")
    if metric and (metric.name not in suited or metric != MetricConfig(name=metric.name)):
        raise unsuited_metric_error(metric, "multi-label", [f"{', '.join(suited)} with no options"])
    keys = suited if metric and metric.name == "accuracy" else suited[:2]
    return HeadMetrics(
        keys,
        partial(_set_scores, head.labels, keys),
        "--metric micro_f1",
        partial(_class_report, head.labels),
    )


def _set_scores(labels: Sequence[str], keys: Sequence[str], rows: Sequence[Prediction]) -> dict[str, float]:
    """Returns the scores of multi-label predictions. Accuracy counts the rows whose whole set is right."""
    scorer = Scorer("micro_f1", class_labels=labels)
    scores = scorer.score([row["pred"] for row in rows], [row["label"] for row in rows])
    scores["accuracy"] = sum(row["pred"] == row["label"] for row in rows) / len(rows)
    return {key: scores[key] for key in keys}


def _class_report(labels: Sequence[str], rows: Sequence[Prediction]) -> ClassReport:
    """Returns the scores of each class that is wanted or predicted, in the head's order. One label is a set of one."""
    scorer = Scorer("micro_f1", class_labels=labels)
    report = scorer.per_class([row["pred"] for row in rows], [row["label"] for row in rows])
    return {label: report.pop(label) for label in labels if label in report} | report


def _check_metric(head: HeadConfig, metric: MetricConfig) -> None:
    """Raises if the metric does not suit the head, or has settings that the model's classes make needless."""
    suited = _CLASS_METRICS if head.labels else _CORRELATIONS
    if metric.name not in suited:
        raise unsuited_metric_error(metric, head.kind, suited)
    if metric.class_labels or metric.num_classes or metric.labels_are_strings or metric.language:
        raise TrainError(
            f"the model knows its classes, so its metric {metric.name} takes only an average or a positive_class; "
            "remove the rest."
        )


def _scorer_options(metric: MetricConfig, labels: Sequence[str]) -> dict[str, str]:
    """Returns the metric's options for a `Scorer`, which is given each class as its number."""
    average = metric.average or ("macro" if metric.name == "f1" else None)
    options = {"average": average} if average else {}
    if metric.positive_class is not None:
        positive = LabelIndex(labels).find(label_name(metric.positive_class))
    elif metric.name == "binary_f1" or average == "binary":
        positive = 1 if len(labels) == 2 else None
    else:
        return options
    if positive is None:
        raise TrainError(f"binary F1 needs a positive_class, which is one of {', '.join(labels)}.")
    return options | {"positive_class": str(positive)}


def _eval_options(name: str, options: Mapping[str, str], labels: Sequence[str]) -> str:
    """Returns the options with which `megalith eval` computes the same metric."""
    words = ["--metric", name]
    for option, value in options.items():
        words += [flag_of(option), labels[int(value)] if option == "positive_class" else value]
    if name == "average_precision":
        words += ["--pred-field", "probabilities", "--class-labels", ",".join(labels)]
    return shlex.join(words)


def _scorer(name: str, options: Mapping[str, Any], classes: Iterable[int]) -> Scorer:
    return Scorer(name, class_labels=[str(number) for number in classes], **options)


def _class_scores(
    labels: Sequence[str], metrics: Mapping[str, Mapping[str, str]], rows: Sequence[Prediction]
) -> dict[str, float]:
    """Returns each metric's scores for predictions of one class each. `metrics` has their options by name."""
    numbers = {label: str(number) for number, label in enumerate(labels)}
    predicted = [numbers[row["pred"]] for row in rows]
    wanted = [numbers[row["label"]] for row in rows]
    # As in scikit-learn, a class that is neither wanted nor predicted stays out of an average.
    present = sorted(map(int, {*predicted, *wanted}))
    scores = {}
    for name, options in metrics.items():
        uses_probabilities = name == "average_precision"
        needs_every_class = uses_probabilities or "positive_class" in options
        if name == "f1" and len(present) == 1 and not needs_every_class:
            scores[name] = 1.0  # Every row is right, but a scorer needs two classes.
            continue
        scorer = _scorer(
            name, options, range(len(labels)) if needs_every_class or len(present) == 1 else present
        )
        given = [json.dumps(row["probabilities"]) for row in rows] if uses_probabilities else predicted
        found = scorer.score(given, wanted)
        scores |= {key: found[key] for key in scorer.keys}
    return scores


def _correlations(rows: Sequence[Prediction]) -> dict[str, float]:
    """Returns Pearson's and Spearman's correlation between the predictions and the labels."""
    predicted = [repr(row["pred"]) for row in rows]
    wanted = [repr(row["label"]) for row in rows]
    return {name: Scorer(name).score(predicted, wanted)[name] for name in _CORRELATIONS}
