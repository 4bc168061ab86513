"""The base class of tasks, built in or the user's own: what the trainer needs in order to train a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.data import Portion, TrainingData
from megalith.train.interfaces.evaluation import Evaluation, Part, Runner
from megalith.train.interfaces.plugin import Plugin
from megalith.train.interfaces.spec import ModelSpec


class RunStart(NamedTuple):
    """Holds what a task may use before the first step. Every rank must make the same calls."""

    runner: Runner
    evaluations: Sequence[Evaluation]
    """Those of validation and of the test."""
    setup: object
    """Stands for what shapes the model's rounding besides the settings, such as the ranks. A cache's key needs it."""
    samples_ahead: Callable[[], np.ndarray]
    """Returns the distinct indices of the samples that the remaining steps train on, as they first come."""
    initial_weights: Callable[[], AbstractContextManager[None]]
    """Returns a context in which the model has the weights that the run began with, even after a resume."""
    note: Callable[[str], None]
    """Shows a line to the user."""


class Task(Plugin, ABC):
    """A model, the data that trains it, and how it is evaluated. `data.kind` names one.

    Its methods are called once, in this order, in every process, with the global generators seeded by `seed`.
    """

    config: RunConfig
    """The run's settings. They are set before `open` is called."""
    resumed: Checkpoint | None
    """The checkpoint that the run resumes, if there is one."""
    tokenizer: Tokenizer | None = None
    """The tokenizer, if the task has one. It is saved with each checkpoint and the export."""
    prompts: PromptFormat | None = None
    """How a text is cut and wrapped in special tokens. It is saved too, so that `predict` does the same."""
    unscored: Sequence[str] = ()
    """Values that the settings ask for, but for which no data is left. The run's result has them as None."""
    sample_length: int = 1
    """The most tokens of one sample, for `tokens_per_second`."""

    def open(self) -> None:
        """Opens and checks the files."""

    @abstractmethod
    def model(self) -> ModelSpec:
        """Returns the spec that builds the model, prepares its batches and names its losses."""

    @abstractmethod
    def training_data(self) -> TrainingData:
        """Returns the training samples and their order."""

    def evaluations(self, part: Part) -> Sequence[Evaluation]:
        """Returns the sets to evaluate for "validation" or "test". It is not called for a part that is turned off."""
        return []

    def start(self, start: RunStart) -> None:
        """Runs the model once before training, as for a reference's outputs. It is called again after each resume."""

    def save_state(self, folder: Path) -> None:
        """Writes files of the task's own into a new checkpoint, where a resume finds them in `resumed.path`.

        Only the first rank calls it, perhaps in the background.
        """

    def logged(self, statistics: Mapping[str, Any], samples: int) -> Mapping[str, Any]:
        """Returns what a step logs of the model's statistics, which are sums over its samples."""
        return statistics

    def tokens(self, work: Mapping[str, float]) -> tuple[float, float]:
        """Returns a step's tokens, with padding and without, from its `samples` and the spec's `work`."""
        padded = work.get("padded", work["samples"] * self.sample_length)
        return padded, work.get("real", padded)

    def identity(self) -> dict[str, str | None]:
        """Returns what the trained model's ids and labels mean, such as its tokenizer. It is stored with the model."""
        return {"tokenizer": self.tokenizer.fingerprint if self.tokenizer else None}

    def stored_model(self, model: ModelConfig, checkpoint: Checkpoint | None) -> ModelConfig:
        """Returns the model's config with whatever validation has chosen, such as a threshold.

        It is called for each checkpoint and for the export, whose weights are those of `checkpoint` if that is given.
        """
        return model

    def evaluation_portions(self, part: Part, evaluations: Sequence[Evaluation]) -> list[Portion]:
        """Returns the rows that `check` prints for these evaluations in its table of data."""
        drawn = sum(len(evaluation.indices) for evaluation in evaluations)
        return [
            Portion(evaluation.name or "the dataset", len(evaluation.source), len(evaluation.indices) / drawn)
            for evaluation in evaluations
        ]

    def describe(self) -> Iterable[str]:
        """Returns lines for `check` on what the files hold, such as their columns and one example."""
        return ()

    def describe_overlap(self) -> Iterable[str]:
        """Returns lines for `check` on the text that the run both trains on and scores."""
        return ()

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterable[str]:
        """Returns one row of a batch as lines, for `data batch`. With no lines, the model's spec decodes the row."""
        return ()

    def tokenizer_evidence(self) -> str:
        """Returns a clause for `check` on how far the data is known to suit the tokenizer."""
        return "the data is text"
