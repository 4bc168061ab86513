"""An evaluation that scores what a head predicts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megalith.eval import write_rows
from megalith.train.config.run import RunConfig
from megalith.train.config.scoring import MetricConfig
from megalith.train.interfaces.evaluation import Evaluation, Part, Runner
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.labelling import Labelling


class Predicted(Evaluation):
    watches = "head"

    def __init__(
        self,
        labelling: Labelling,
        examples: Sequence[Example],
        name: str | None = None,
        metric: MetricConfig | None = None,
        predictions_file: Path | None = None,
        **choice: Any,
    ) -> None:
        self.rows = labelling.encode(examples)
        super().__init__(self.rows, name, **choice)
        self._labelling, self._examples, self._file = labelling, examples, predictions_file
        self.judge = labelling.judge(examples, metric)
        self.metrics = dict.fromkeys(self.judge.keys, "max")
        self.indices = self.rows.longest_first()

    def settle(self, config: RunConfig, part: Part) -> None:
        """A limit counts examples, so that none is scored on only some of its rows."""
        super().settle(config, part)
        limits = config.validation
        count = limits.count(part, len(self._examples), self.global_size, limits.drop_last)
        self._examples, self.indices = self._examples[:count], self.rows.longest_first(count)
        self.global_size = max(
            self.global_size, 16 * self.micro_size
        )  # So that each rank's batches are full.

    def keep(self, output: Any) -> np.ndarray:
        return self._labelling.reduce(np.asarray(output))

    def score(self, runner: Runner) -> dict[str, float]:
        outputs = runner.watched()

        def judge() -> dict[str, float]:
            by_row = self.rows.by_row(outputs, self.indices)
            predictions = self._labelling.predictions(self._examples, self.rows, by_row)
            scores = self.judge.score(predictions)
            if self._file:
                write_rows(self._file, predictions)
            return {key: scores[key] for key in self.metrics}

        return runner.once(judge)
