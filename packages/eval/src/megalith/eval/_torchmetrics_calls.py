"""The calls into torchmetrics. This module imports torch, so it is itself imported only when scoring."""

from collections.abc import Sequence
from typing import Any

import torch
from torchmetrics.functional import classification, regression


def _columns(
    pairs: Sequence[tuple[float, float]], counts: Sequence[int], dtype: torch.dtype
) -> tuple[torch.Tensor, ...]:
    """Predictions and labels, each [examples], on the CPU whatever the default device is."""
    distinct = torch.tensor(pairs, dtype=dtype, device="cpu")
    return distinct.repeat_interleave(torch.tensor(counts, device="cpu"), dim=0).unbind(1)


def classification_score(
    name: str, pairs: Sequence[tuple[int, int]], counts: Sequence[int], known: int, average: Any
) -> float:
    """Scores (prediction, label) pairs of class indices. The index `known` is an unknown prediction."""
    predicted, labels = _columns(pairs, counts, torch.long)
    if name == "average_precision":
        return _average_precision(predicted, labels, known, average)
    # Unknown predictions form a class that no label has, so they are always wrong.
    size = max(known, int(predicted.max()) + 1)
    if name == "matthews_corr_coef":
        return classification.multiclass_matthews_corrcoef(predicted, labels, size).item()
    score = classification.multiclass_accuracy if name == "accuracy" else classification.multiclass_f1_score
    if average != "macro":
        return score(predicted, labels, size, average).item()
    present = torch.cat([predicted[predicted < known], labels]).unique()
    return score(predicted, labels, size, "none")[present].mean().item()


def _average_precision(predicted: torch.Tensor, labels: torch.Tensor, known: int, average: str) -> float:
    """Generated text has no probabilities: the predicted class scores 1 and every other 0."""
    if average == "micro":
        classes = torch.arange(known, device="cpu")
        scores, wanted = predicted[:, None] == classes, labels[:, None] == classes
        return classification.binary_average_precision(scores.float(), wanted).item()
    present, support = labels.unique(return_counts=True)
    each = [classification.binary_average_precision((predicted == c).float(), labels == c) for c in present]
    weights = support if average == "weighted" else torch.ones_like(support)
    return (torch.stack(each) * weights / weights.sum()).sum().item()


def correlation(name: str, pairs: Sequence[tuple[float, float]], counts: Sequence[int]) -> float:
    """Correlates two columns, of which neither may be constant."""
    columns = _columns(pairs, counts, torch.float64)
    if name == "spearman_corr_coef":
        return regression.spearman_corrcoef(*columns).item()
    # torchmetrics gives NaN for a tiny or overflowing variance; the scale does not affect the result.
    scaled = [column / column.abs().max() for column in columns]
    return regression.pearson_corrcoef(*((x - x.mean()) / x.std() for x in scaled)).item()
