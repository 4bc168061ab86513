"""The formulas for classes and numbers, in 64 bits. Each takes distinct examples and how often each occurs.

torchmetrics does not serve here: its ranks overflow 32 bits, and its sigmoid makes ties of large scores.
This module imports numpy, so it is itself imported only when scoring.
"""

from collections.abc import Sequence

import numpy as np


def class_score(
    name: str, pairs: Sequence[tuple[int, int]], counts: Sequence[int], known: int, average: str | None
) -> float:
    """Returns the score of (prediction, label) pairs of class indices. The index `known` is an unknown prediction."""
    predictions, labels = np.array(pairs).T
    weights = np.array(counts, float)
    total = weights.sum()
    predicted, wanted = (np.bincount(column, weights, known + 1) for column in (predictions, labels))
    hits = np.bincount(labels, weights * (predictions == labels), known + 1)
    if name == "matthews_corr_coef":
        spread = np.sqrt((total**2 - predicted @ predicted) * (total**2 - wanted @ wanted))
        return float((hits.sum() * total - predicted @ wanted) / spread) if spread else 0.0

    hits, predicted, wanted = hits[:known], predicted[:known], wanted[:known]
    if average == "micro":
        if name != "average_precision":
            return float(hits.sum() / total)
        hits, predicted, wanted = (column.sum(keepdims=True) for column in (hits, predicted, wanted))
        total *= known
    recall = hits / wanted.clip(1)
    present = predicted + wanted > 0
    if name == "accuracy":
        each = recall
    elif name == "f1":
        each = 2 * hits / (predicted + wanted).clip(1)
    else:  # The predicted class scores 1 and every other 0, so the curve has two steps.
        each, present = recall * hits / predicted.clip(1) + (1 - recall) * wanted / total, wanted > 0
    return float(np.average(each, weights=wanted if average == "weighted" else present))


def average_precision(
    scores: Sequence[Sequence[float]], labels: Sequence[int], counts: Sequence[int], average: str
) -> float:
    """Returns the average precision of `scores` [examples, classes], where `labels` are column numbers.

    The average "binary" scores the second class alone.
    """
    table, weights = np.array(scores), np.array(counts, float)
    positives = (np.array(labels)[:, None] == np.arange(table.shape[1])) * weights[:, None]
    if average == "binary":
        return _area(table[:, 1], positives[:, 1], weights)
    if average == "micro":
        return _area(table.ravel(), positives.ravel(), weights.repeat(table.shape[1]))
    each = [_area(column, own, weights) for column, own in zip(table.T, positives.T, strict=True)]
    wanted = positives.sum(axis=0)
    return float(np.average(each, weights=wanted if average == "weighted" else wanted > 0))


def _area(scores: np.ndarray, positives: np.ndarray, weights: np.ndarray) -> float:
    """Returns the mean precision at each positive's score. Equal scores share one threshold."""
    _, level = np.unique(-scores, return_inverse=True)
    found = np.bincount(level, positives)
    precision = found.cumsum() / np.bincount(level, weights).cumsum().clip(1)
    return float(found @ precision / max(found.sum(), 1))


def correlation(name: str, pairs: Sequence[tuple[float | None, float]], counts: Sequence[int]) -> float:
    """Returns the correlation, or 0 if a column is constant.

    A prediction of None takes the mean of the others, where it adds nothing to the covariance.
    """
    weights = np.array(counts, float)
    columns = np.array(pairs, float)[weights > 0].T
    weights = weights[weights > 0]
    x, y = deviations = np.zeros_like(columns)
    for column, deviation in zip(columns, deviations, strict=True):
        if (given := ~np.isnan(column)).any():
            values = _ranks(column[given], weights[given]) if name == "spearman_corr_coef" else column[given]
            deviation[given] = _centred(values, weights[given])
    spread = np.sqrt((weights @ x**2) * (weights @ y**2))
    return float(np.clip(weights @ (x * y) / spread, -1, 1)) if spread else 0.0


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each value's rank. Equal values share the mean of their ranks."""
    _, level = np.unique(values, return_inverse=True)
    sizes = np.bincount(level, weights)
    return (sizes.cumsum() - sizes / 2)[level]


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the values minus their mean, after a scaling that does not change any correlation."""
    # Scaling by a power of two and subtracting a neighbour are exact, so a large offset costs no digits.
    values = np.ldexp(values, -np.frexp(np.abs(values).max())[1])
    values -= values[0]
    return values - np.average(values, weights=weights)
