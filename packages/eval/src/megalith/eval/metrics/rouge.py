"""ROUGE through rouge-score: the mean over examples of the F-measure against the best reference."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from megalith.eval.errors import import_library
from megalith.eval.metrics.base import Metric, require_references
from megalith.eval.metrics.normalization import rouge_tokens

ROUGES = ("rouge1", "rouge2", "rougeL")

RougeOutcome = tuple[float, ...]


class Rouge(Metric[RougeOutcome]):
    """One of `ROUGES`, or all three under the name "rouge"."""

    def __init__(self, name: str) -> None:
        self.keys = ROUGES if name == "rouge" else (name,)

    @cached_property
    def _scorer(self) -> Any:
        # rouge-score's own tokenizer drops every letter but a to z.
        tokenizer = SimpleNamespace(tokenize=rouge_tokens)
        return import_library("rouge_score.rouge_scorer", "rouge-score").RougeScorer(
            self.keys, tokenizer=tokenizer
        )

    def outcome(self, prediction: str | None, references: Sequence[str]) -> RougeOutcome:
        """Returns each F-measure against the best reference. A missing prediction is an empty text."""
        best = self._scorer.score_multi(require_references(references), prediction or "")
        return tuple(float(best[key].fmeasure) for key in self.keys)

    def summarize(self, tally: Mapping[RougeOutcome, int]) -> dict[str, float]:
        """Returns the mean of each F-measure, and the number of examples."""
        total = sum(tally.values())
        return {
            key: math.fsum(outcome[i] * count for outcome, count in tally.items()) / total
            for i, key in enumerate(self.keys)
        } | {"total": total}

    def example_scores(self, outcome: RougeOutcome) -> dict[str, float]:
        """Returns one example's F-measures."""
        return dict(zip(self.keys, outcome, strict=True))

    def error(self, outcome: RougeOutcome) -> float:
        """Returns how far the last F-measure is below 1."""
        return 1 - outcome[-1]
