"""ROUGE through rouge-score: the mean over examples of the F-measure against the best reference."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from megalith.eval._errors import library
from megalith.eval._metric import Metric, some_references
from megalith.eval._normalize import rouge_tokens

ROUGES = ("rouge1", "rouge2", "rougeL")

RougeOutcome = tuple[float, ...]


class Rouge(Metric[RougeOutcome]):
    def __init__(self, name: str) -> None:
        self.keys = ROUGES if name == "rouge" else (name,)

    @cached_property
    def _scorer(self) -> Any:
        tokenizer = SimpleNamespace(tokenize=rouge_tokens)  # Its own drops every letter but a to z.
        return library("rouge_score.rouge_scorer", "rouge-score").RougeScorer(self.keys, tokenizer=tokenizer)

    def outcome(self, prediction: str | None, references: Sequence[str]) -> RougeOutcome:
        best = self._scorer.score_multi(some_references(references), prediction or "")
        return tuple(float(best[key].fmeasure) for key in self.keys)

    def summarize(self, tally: Mapping[RougeOutcome, int]) -> dict[str, float]:
        total = sum(tally.values())
        return {
            key: math.fsum(outcome[i] * count for outcome, count in tally.items()) / total
            for i, key in enumerate(self.keys)
        } | {"total": total}

    def example_scores(self, outcome: RougeOutcome) -> dict[str, float]:
        return dict(zip(self.keys, outcome, strict=True))

    def error(self, outcome: RougeOutcome) -> float:
        return 1 - outcome[-1]
