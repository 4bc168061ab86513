"""Percentile bootstrap intervals, and the paired test between two systems."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from megalith.eval.metrics.base import Metric


def resample(metric: Metric[Any], tally: Mapping[tuple[Any, ...], int], count: int, seed: int) -> np.ndarray:
    """Returns resampled scores [systems, keys, count]. A key of `tally` has one outcome for each system.

    Drawing examples with replacement is the same as drawing the counts from a multinomial, which takes no
    longer for a long file. All systems are scored on the same draws.
    """
    counts = np.array(list(tally.values()))
    systems = []
    for outcomes in zip(*tally, strict=True):
        position = {outcome: i for i, outcome in enumerate(dict.fromkeys(outcomes))}
        systems.append((position, np.array([position[outcome] for outcome in outcomes])))

    generator = np.random.default_rng(seed)
    scores = np.empty((len(systems), len(metric.keys), count))
    for draw in range(count):
        drawn = generator.multinomial(counts.sum(), counts / counts.sum())
        for system, (distinct, positions) in enumerate(systems):
            own_counts = np.bincount(positions, drawn).astype(int).tolist()
            summary = metric.summarize(dict(zip(distinct, own_counts, strict=True)))
            scores[system, :, draw] = [summary[key] for key in metric.keys]
    return scores


def intervals(keys: Sequence[str], draws: np.ndarray) -> dict[str, list[float]]:
    """Returns the bounds of the central 95% of `draws` [keys, count], for each key."""
    return dict(zip(keys, np.percentile(draws, [2.5, 97.5], axis=1).T.tolist(), strict=True))


def p_values(keys: Sequence[str], differences: np.ndarray) -> dict[str, float]:
    """Returns two-sided p-values: twice the share of `differences` [keys, count] on the rarer side of zero.

    One is added to both counts, so that no p-value is 0.
    """
    rarer = np.minimum((differences <= 0).sum(axis=1), (differences >= 0).sum(axis=1))
    return dict(zip(keys, np.minimum(1, 2 * (rarer + 1) / (differences.shape[1] + 1)).tolist(), strict=True))
