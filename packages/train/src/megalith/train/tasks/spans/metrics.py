"""Scores predicted answers as SQuAD does, by exact match and F1."""

from collections.abc import Sequence
from functools import partial

from megalith.eval import Scorer
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.labelled.processor import HeadMetrics, unsuited_metric_error


def span_metrics(metric: MetricConfig | None, *, may_abstain: bool) -> HeadMetrics:
    """Returns SQuAD's metrics, with those at the best threshold if the model may give no answer."""
    if metric:
        _check_metric(metric)
    language = metric.language if metric else None
    scorer = Scorer("squad", language=language, best_threshold=may_abstain)
    eval_options = f"--metric squad --language {language}" if language else "--metric squad"
    return HeadMetrics(scorer.keys, partial(_scores, scorer), eval_options)


def _check_metric(metric: MetricConfig) -> None:
    if metric != MetricConfig(name=metric.name, language=metric.language):
        raise TrainError("the metric of a spans head takes only a language; remove the rest.")
    gives_only_language = metric.language and "name" not in metric.model_fields_set
    if metric.name not in ("squad", "exact_match", "f1") and not gives_only_language:
        raise unsuited_metric_error(metric, "spans", ["squad"])


def _scores(scorer: Scorer, rows: Sequence[Prediction]) -> dict[str, float]:
    """Returns SQuAD's scores, with those at the best threshold if the rows have no-answer scores."""
    for_threshold = {}
    if "no_answer_score" in rows[0]:
        for_threshold["no_answer_scores"] = [row["no_answer_score"] for row in rows]
        for_threshold["best_spans"] = [row["best_span"] for row in rows]
    scores = scorer.score([row["pred"] for row in rows], [row["label"] for row in rows], **for_threshold)
    if "NoAns_total" in scores:
        return scores
    # Every question has an answer, so the scores of that subset would only repeat the whole set's.
    return {key: value for key, value in scores.items() if not key.startswith("HasAns")}
