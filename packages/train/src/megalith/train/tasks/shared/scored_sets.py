"""Turns the files of `data.validation` or `data.test` into evaluations, in the same way for every fine-tuning task."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megalith.eval import EvalError, Scorer
from megalith.train.config.run import RunConfig
from megalith.train.config.scoring import MetricConfig
from megalith.train.config.task_settings import TableData
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.tasks.shared.prediction_files import predictions_file


@dataclass(frozen=True)
class ScoredSet:
    """One file of `data.validation` or `data.test`, with the settings that apply to it."""

    config: RunConfig
    part: Part
    settings: Any
    """The whole section, which is the task's own subclass of `ScoredSets`."""
    number: int
    file: str
    targets: str | None

    @property
    def name(self) -> str:
        """Returns the name that the user gave the set, or else one from its number."""
        return self.settings.names[self.number] if self.settings.names else f"dataloader{self.number}"

    @property
    def name_if_needed(self) -> str | None:
        """Returns the name, or None for a part's only set, whose scores need no name unless the user gave one."""
        return self.name if self.settings.names or len(self.settings.sets()) > 1 else None

    @property
    def metric(self) -> MetricConfig | None:
        """Returns the set's own metric, or else the one that all the part's sets have."""
        return self.settings.metrics[self.number] if self.settings.metrics else self.settings.metric

    @property
    def micro_size(self) -> int:
        """Returns how many rows a rank scores at once."""
        return self.settings.micro_batch_size or self.config.batch.micro_size

    @property
    def global_size(self) -> int:
        """Returns how many rows count as one batch, for `validation.batches` and for dropping the last batch."""
        size = getattr(self.settings, "global_batch_size", None) or self.config.batch.global_size
        assert size is not None
        return size

    def scorer(self) -> Scorer | None:
        """Returns the scorer of generated text that the metric describes, if there is a metric."""
        try:
            return Scorer(**self.metric.model_dump()) if self.metric else None
        except EvalError as error:
            field = f"data.{self.part}.{'metrics' if self.settings.metrics else 'metric.name'}"
            raise TrainError(f"the {self.part} metric (`{field}`) cannot be used: {error}") from error

    def choose_rows(self, total: int, *, shuffle: bool, drop_last: bool) -> np.ndarray:
        """Returns the numbers of the rows to score, in order. With `shuffle`, a limit takes a fixed random choice."""
        count = self.config.validation.count(self.part, total, self.global_size, drop_last)
        order = np.random.default_rng(self.config.seed).permutation(total) if shuffle else np.arange(total)
        return np.sort(order[:count])

    def predictions_file(self) -> Path | None:
        """Returns the file for the set's predictions, if they are wanted. Raises if that would lose anything."""
        data, prefix = self.config.data, self.settings.predictions_prefix
        assert isinstance(data, TableData)
        inputs = [path for paths in data.all_sets() for path in paths]
        return predictions_file(prefix, self.part, self.name, inputs) if prefix else None


def build_evaluations(
    config: RunConfig, part: Part, build: Callable[[ScoredSet], Evaluation]
) -> list[Evaluation]:
    """Returns `build(set)` for each file of the part, unless it is turned off. Raises all files' problems at once."""
    settings = getattr(config.data, part)
    if settings is None or 0 in config.validation.limits(part):
        return []
    problems, evaluations = Problems(), []
    for number, (file, targets) in enumerate(settings.sets()):
        with problems.noting():
            evaluations.append(build(ScoredSet(config, part, settings, number, file, targets)))
    problems.raise_any()
    return evaluations
