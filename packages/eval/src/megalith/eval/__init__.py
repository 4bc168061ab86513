"""Scores predictions: SQuAD exact match and F1, string match, classes, correlation, entities, BLEU and ROUGE.

`megalith.eval.torch_metrics` has `torchmetrics.Metric` classes; it is not imported here since it needs torch.
"""

from megalith.eval.errors import EvalError
from megalith.eval.files.writing import write_predictions, write_rows
from megalith.eval.metrics.entities import find_entities, is_entity_tag
from megalith.eval.metrics.labels import (
    NO_LABELS,
    are_indicators,
    indicator,
    is_no_label,
    joined_labels,
    names_a_class,
    split_labels,
)
from megalith.eval.metrics.retrieval import RETRIEVAL_DEPTH, RETRIEVAL_METRICS
from megalith.eval.report.rendering import render_classes
from megalith.eval.report.scoring import score_file
from megalith.eval.scorer import METRICS, Scorer

__all__ = [
    "METRICS",
    "NO_LABELS",
    "RETRIEVAL_DEPTH",
    "RETRIEVAL_METRICS",
    "EvalError",
    "Scorer",
    "are_indicators",
    "find_entities",
    "indicator",
    "is_entity_tag",
    "is_no_label",
    "joined_labels",
    "names_a_class",
    "render_classes",
    "score_file",
    "split_labels",
    "write_predictions",
    "write_rows",
]
