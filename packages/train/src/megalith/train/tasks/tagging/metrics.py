"""Scores predicted tags: by entities if the tags mark them, and otherwise word by word."""

from collections.abc import Sequence

from megalith.eval import Scorer
from megalith.train.config.scoring import MetricConfig
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.labelled.processor import ClassReport, HeadMetrics, unsuited_metric_error


def tagging_metrics(has_entities: bool, metric: MetricConfig | None) -> HeadMetrics:
    """Returns the metrics of a tagger. `metric` may only name one of those, without options."""
    suited = ["accuracy", "f1", "entity_f1"] if has_entities else ["accuracy", "f1"]
    if metric and (metric.name not in suited or metric != MetricConfig(name=metric.name)):
        raise unsuited_metric_error(metric, "tagging", suited)
    if has_entities:
        return HeadMetrics(
            ["f1", "precision", "recall", "accuracy"], _entity_scores, "--metric entity_f1", _entity_report
        )
    return HeadMetrics(
        ["accuracy", "f1"], _word_scores, "--metric f1 --average macro --labels-are-strings", _word_report
    )


def _entity_report(rows: Sequence[Prediction]) -> ClassReport:
    return Scorer("entity_f1").per_class([row["pred"] for row in rows], [row["label"] for row in rows])


def _word_report(rows: Sequence[Prediction]) -> ClassReport:
    predicted, wanted = ([tag for row in rows for tag in row[key]] for key in ("pred", "label"))
    return Scorer("micro_f1", class_labels=sorted({*predicted, *wanted})).per_class(predicted, wanted)


def _entity_scores(rows: Sequence[Prediction]) -> dict[str, float]:
    """Returns F1, precision and recall over entities, their number, and the accuracy over words."""
    scores = Scorer("entity_f1").score([row["pred"] for row in rows], [row["label"] for row in rows])
    return {
        "f1": scores["entity_f1"],
        "precision": scores["precision"],
        "recall": scores["recall"],
        "accuracy": _word_accuracy(rows),
        "entities": scores["entities"],
    }


def _word_scores(rows: Sequence[Prediction]) -> dict[str, float]:
    """Returns the accuracy and the macro F1 of the words' tags."""
    predicted = [tag for row in rows for tag in row["pred"]]
    wanted = [tag for row in rows for tag in row["label"]]
    numbers = {tag: str(number) for number, tag in enumerate(sorted({*predicted, *wanted}))}
    if len(numbers) == 1:  # Every word is right, but a scorer needs two classes.
        return {"accuracy": 1.0, "f1": 1.0}
    scorer = Scorer("f1", average="macro", num_classes=len(numbers))
    scores = scorer.score([numbers[tag] for tag in predicted], [numbers[tag] for tag in wanted])
    return {"accuracy": _word_accuracy(rows), "f1": scores["f1"]}


def _word_accuracy(rows: Sequence[Prediction]) -> float:
    hits = [tag == wanted for row in rows for tag, wanted in zip(row["pred"], row["label"], strict=True)]
    return sum(hits) / len(hits)
