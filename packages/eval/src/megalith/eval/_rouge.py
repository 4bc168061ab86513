"""ROUGE through rouge-score: the mean over examples of the F-measure against the best reference."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from megalith.eval._errors import library
from megalith.eval._metric import Metric, some_references

ROUGES = ("rouge1", "rouge2", "rougeL")


class RougeOutcome(NamedTuple):
    scores: tuple[float, ...]
    unreadable: bool  # Most of the reference's letters are ones that rouge-score drops.


class Rouge(Metric[RougeOutcome]):
    def __init__(self, name: str) -> None:
        self.keys = ROUGES if name == "rouge" else (name,)

    @cached_property
    def _scorer(self) -> Any:
        # Left to choose this tokenizer itself, it logs through absl, which adds a handler to the root logger.
        tokenizer = library("rouge_score.tokenizers", "rouge-score").DefaultTokenizer(use_stemmer=False)
        return library("rouge_score.rouge_scorer", "rouge-score").RougeScorer(self.keys, tokenizer=tokenizer)

    def outcome(self, prediction: str | None, references: Sequence[str]) -> RougeOutcome:
        best = self._scorer.score_multi(some_references(references), prediction or "")
        letters = [letter.isascii() for letter in references[0] if letter.isalpha()]
        return RougeOutcome(
            tuple(float(best[key].fmeasure) for key in self.keys), 2 * sum(letters) < len(letters)
        )

    def summarize(self, tally: Mapping[RougeOutcome, int]) -> dict[str, float]:
        total = sum(tally.values())
        return {
            key: math.fsum(outcome.scores[i] * count for outcome, count in tally.items()) / total
            for i, key in enumerate(self.keys)
        } | {"total": total}

    def example_scores(self, outcome: RougeOutcome) -> dict[str, float]:
        return dict(zip(self.keys, outcome.scores, strict=True))

    def error(self, outcome: RougeOutcome) -> float:
        return 1 - outcome.scores[-1]

    def warnings(self, tally: Mapping[RougeOutcome, int]) -> list[str]:
        if not (unreadable := sum(count for outcome, count in tally.items() if outcome.unreadable)):
            return []
        return [
            f"{unreadable:,} of {sum(tally.values()):,} references are mostly in letters other than a to z, "
            "which ROUGE drops. The metric chrf suits them."
        ]
