"""An evaluation during training that scores what a head predicts."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from megalith.eval import write_rows
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.data import digest_of
from megalith.train.interfaces.evaluation import Evaluation, Part, Runner
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.processor import Processor
from megalith.train.tasks.shared.scored_sets import ScoredSet

# A global batch has this many micro-batches at least, so that those of each rank are full.
_MIN_MICRO_BATCHES = 16


class HeadEvaluation(Evaluation):
    """Logs the loss and the head's metrics on some examples. `stored_format` is the model's `InputFormat`."""

    watches, output_rows = "head", "labels"

    def __init__(
        self, processor: Processor, scored: ScoredSet, examples: list[Example], stored_format: str
    ) -> None:
        self._processor, self.examples = processor.for_metric(scored.metric), examples
        self._predictions_file = scored.predictions_file()
        self.rows = processor.encode(self.examples)
        digest = digest_of(_digest(self.examples), stored_format, scored.metric)
        super().__init__(self.rows, scored.name_if_needed, micro_size=scored.micro_size, digest=digest)
        self._head_metrics = processor.metrics(self.examples, scored.metric)
        self.metrics = dict.fromkeys(self._head_metrics.keys, "max")

    def settle(self, config: RunConfig, part: Part) -> None:
        """Chooses the rows. A limit counts examples, so that none is scored on only some of its rows."""
        super().settle(config, part)
        limits = config.validation
        count = limits.count(part, len(self.examples), self.global_size, limits.drop_last)
        self.examples = self.examples[:count]
        self.indices = self.rows.longest_first(count)
        self.global_size = max(self.global_size, _MIN_MICRO_BATCHES * self.micro_size)

    def keep(self, output: Any) -> Any:
        """Returns what the predictions need of one micro-batch's logits."""
        return self._processor.reduce(np.asarray(output))

    def score(self, runner: Runner) -> dict[str, float]:
        """Returns the scores, which the first rank computes from the logits of the pass that found the loss."""
        outputs = runner.watched()
        return runner.once(lambda: self.score_rows(self.rows.split_outputs(outputs, self.indices)))

    def score_rows(self, outputs: Sequence[Any]) -> dict[str, float]:
        """Returns the scores from each row's reduced logits, and writes any predictions. The first rank calls it."""
        predictions = self._processor.predictions(self.examples, self.rows, outputs)
        scores = self._head_metrics.score(predictions)
        if self._predictions_file:
            write_rows(self._predictions_file, predictions)
        return {key: scores[key] for key in self._head_metrics.keys}


def _digest(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.content())
    return digest.hexdigest()[:32]
