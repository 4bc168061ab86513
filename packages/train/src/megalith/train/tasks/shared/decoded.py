"""An evaluation that decodes each prompt, and scores the text against its label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalith.eval import Scorer, write_predictions
from megalith.train.interfaces.data import Samples
from megalith.train.interfaces.evaluation import Direction, Evaluation, Runner


@dataclass(frozen=True)
class Scoring:
    """The prompts, their texts and their labels are those of the evaluated rows, in order."""

    scorer: Scorer
    prompts: Sequence[Sequence[int]]
    inputs: Sequence[str]
    labels: Sequence[str]
    decode: Callable[[Sequence[int]], str]
    """Returns the text to score from the ids that the model wrote."""
    end_ids: Sequence[int]
    max_new_tokens: int
    predictions_file: Path | None


class Decoded(Evaluation):
    def __init__(self, source: Samples, name: str | None, scoring: Scoring, **choice: Any) -> None:
        super().__init__(source, name, **choice)
        self._scoring, scorer = scoring, scoring.scorer
        better: Direction = "max" if scorer.higher_is_better else "min"
        unknown: dict[str, Direction] = {"unknown_predictions": "min"} if scorer.counts_unknown else {}
        self.metrics = dict.fromkeys(scorer.keys, better) | unknown | {scorer.name: better}

    def score(self, runner: Runner) -> dict[str, float]:
        scoring = self._scoring
        outputs = runner.generate(
            scoring.prompts,
            eos_id=scoring.end_ids,
            max_new_tokens=scoring.max_new_tokens,
            batch_size=self.micro_size,
        )

        def judge() -> dict[str, float]:
            predictions, scorer = [scoring.decode(ids).strip() for ids in outputs], scoring.scorer
            if scoring.predictions_file:
                write_predictions(scoring.predictions_file, scoring.inputs, predictions, scoring.labels)
            found = scorer.score(predictions, scoring.labels)
            found[scorer.name] = found[scorer.keys[-1]]  # So that validation_<metric name> always exists.
            return {key: found[key] for key in self.metrics}

        return runner.once(judge)
