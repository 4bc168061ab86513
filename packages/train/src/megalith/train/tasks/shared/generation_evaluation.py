"""An evaluation during training that generates a text for each prompt, and scores it against its reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalith.eval import Scorer, write_predictions
from megalith.train.interfaces.data import Samples
from megalith.train.interfaces.evaluation import Evaluation, Runner
from megalith.train.tasks.shared.generation_scoring import score_directions


@dataclass(frozen=True, kw_only=True)
class GenerationSet:
    """Says what to generate and how to score it. The three lists have an entry for each evaluated row, in order."""

    prompts: Sequence[Sequence[int]]
    inputs: Sequence[str]
    """The prompts as text, for the predictions file."""
    references: Sequence[str]
    scorer: Scorer
    decode: Callable[[Sequence[int]], str]
    """Returns the text to score from the ids that the model wrote."""
    end_ids: Sequence[int]
    max_new_tokens: int
    predictions_file: Path | None


class GenerationEvaluation(Evaluation):
    """Logs the loss on `source`, and the scores of greedily generated text. `options` are those of `Evaluation`."""

    def __init__(self, source: Samples, name: str | None, generation: GenerationSet, **options: Any) -> None:
        super().__init__(source, name, **options)
        self._generation = generation
        self.metrics = score_directions(generation.scorer)

    def score(self, runner: Runner) -> dict[str, float]:
        """Generates on all ranks, and returns the scores that the first one computes."""
        outputs = runner.generate(
            self._generation.prompts,
            eos_id=self._generation.end_ids,
            max_new_tokens=self._generation.max_new_tokens,
            batch_size=self.micro_size,
        )
        return runner.once(lambda: self._score_outputs(outputs))

    def _score_outputs(self, outputs: Sequence[Sequence[int]]) -> dict[str, float]:
        """Decodes the generated ids, writes the predictions file if there is one, and returns the scores."""
        generation, scorer = self._generation, self._generation.scorer
        predictions = [generation.decode(ids).strip() for ids in outputs]
        if generation.predictions_file:
            write_predictions(
                generation.predictions_file, generation.inputs, predictions, generation.references
            )
        scores = scorer.score(predictions, generation.references)
        scores[scorer.name] = scores[scorer.keys[-1]]  # So that validation_<metric name> always exists.
        return {key: scores[key] for key in self.metrics}
