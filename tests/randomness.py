"""What a dropout mask must look like."""

import pytest
import torch


def assert_independent_drops(factors, rate):
    """`factors` [rows, columns] are what ones became. The bounds are those of independent draws."""
    is_dropped = factors == 0
    torch.testing.assert_close(factors[~is_dropped], torch.full_like(factors, 1 / (1 - rate))[~is_dropped])
    scores = (is_dropped.double() - rate) / (rate * (1 - rate)) ** 0.5
    assert scores.mean().abs() < 4 / scores.numel() ** 0.5
    for lines in (scores, scores.T):
        count, length = lines.shape
        correlations = (lines @ lines.T / length**0.5)[~torch.eye(count, dtype=torch.bool)]
        assert correlations.std().item() == pytest.approx(1, abs=0.1)
        assert correlations.abs().max() < 6.5
