"""Reads what a run left in its folder."""

import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from megalith.train.engine.engine import Engine
from tests.support import FIXTURES

VOCAB = FIXTURES / "text" / "wordpiece_vocab.txt"
DROPOUT = ("model.hidden_dropout=0.1", "model.attention_dropout=0.1")
# Adam turns the rounding noise in a gradient that should be zero into a whole step, unless epsilon hides it.
CALM_ADAM = "optimizer.epsilon=1e-3"


def layout(text):
    """For example "4 tensor=2 memory.recompute=full": the ranks, then fields of `parallel` or of other sections."""
    ranks, *fields = text.split()
    return [
        f"hardware.devices={ranks}",
        *(f if "." in f.partition("=")[0] else f"parallel.{f}" for f in fields),
    ]


def before_step(number, action):
    """A context in which `action` is called just before this process takes its step of that number, from 1."""
    numbers, step = itertools.count(1), Engine.step

    def step_after_action(*arguments, **options):
        if next(numbers) == number:
            action()
        return step(*arguments, **options)

    return patch.object(Engine, "step", step_after_action)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Run:
    folder: Path

    @property
    def rows(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

    def steps_with(self, name):
        return [row["step"] for row in self.rows if name in row]

    @property
    def weights(self):
        return load_file(self.folder / "model" / "model.safetensors")

    @property
    def checkpoints(self):
        return sorted(path.name for path in self.folder.glob("checkpoints/[!.]*"))


def scores_of(kind):
    """HDF5 shards have no validation data."""
    return () if kind in ("hdf5", "bert_from_preprocessed") else ("val_loss",)


def assert_same_run(actual, expected, tolerance=0.0, scores=("val_loss",)):
    """`scores` must be in both. Any other validation or test loss must be in both or in neither."""
    for name in ("loss", "grad_norm", "lr", "consumed_samples", *scores):
        assert any(map(_is_finite, expected.column(name))), f"there is no {name} to compare"
    for name in ("loss", "grad_norm", "lr", "consumed_samples"):
        assert actual.column(name) == _near(expected.column(name), tolerance), name
    for name in {"val_loss", "test_loss", *scores}:
        assert actual.column(name)[-1:] == _near(expected.column(name)[-1:], tolerance), name
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=tolerance)


def assert_other_losses(one, other):
    """A run that has diverged differs from any, and shows nothing."""
    losses = one.column("loss"), other.column("loss")
    assert all(column and all(map(_is_finite, column)) for column in losses), losses
    assert losses[0] != losses[1]


def _is_finite(value):
    return value is not None and math.isfinite(value)


def _near(values, tolerance):
    return [value and pytest.approx(value, rel=tolerance, abs=tolerance) for value in values]
