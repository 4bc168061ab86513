"""SQuAD 2.0's scores at the best no-answer threshold, found as the official script finds it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from megalith.eval.metrics.base import Metric
from megalith.eval.metrics.squad import Squad, SquadOutcome


class ScoredAnswer(str):
    """A prediction with its no-answer score. Since it is a `str`, it is paired and written like any other."""

    span: str  # The answer before any threshold.
    score: float
    position: int  # Its place among all scores. The official script takes equal scores in that order.

    @classmethod
    def of(cls, text: str, span: str, score: float, position: int) -> Self:
        """Returns the prediction `text` with these attributes."""
        answer = cls(text)
        answer.span, answer.score, answer.position = span, score, position
        return answer


class Step(NamedTuple):
    """The change in the sums of exact match and F1 if one question is answered, and not left unanswered."""

    score: float
    position: int
    exact: float
    f1: float


# A missing prediction has no step.
ThresholdOutcome = tuple[SquadOutcome, Step | None]


def _squad_tally(tally: Mapping[ThresholdOutcome, int]) -> Counter[SquadOutcome]:
    """Returns the tally of SQuAD's own outcomes, without the steps."""
    outcomes: Counter[SquadOutcome] = Counter()
    for (outcome, _), count in tally.items():
        outcomes[outcome] += count
    return outcomes


class BestThreshold(Metric[ThresholdOutcome]):
    """Computes SQuAD's scores, and those that the best threshold on the no-answer score would give."""

    keys = (*Squad.keys, "best_exact", "best_f1")

    def __init__(self, squad: Squad) -> None:
        self._squad = squad

    def outcome(self, prediction: str | None, references: Sequence[str]) -> ThresholdOutcome:
        """Returns SQuAD's outcome for the prediction as it is written, and the step that answering makes."""
        given = self._squad.outcome(prediction, references)
        if not isinstance(prediction, ScoredAnswer):
            return given, None
        if given.answerable:
            span = self._squad.outcome(prediction.span, references)
            return given, Step(prediction.score, prediction.position, span.exact, span.f1)
        loss = -bool(prediction.span)
        return given, Step(prediction.score, prediction.position, loss, loss)

    def summarize(self, tally: Mapping[ThresholdOutcome, int]) -> dict[str, float]:
        """Returns SQuAD's scores, and the best ones as questions are answered in the order of their scores."""
        scores = self._squad.summarize(_squad_tally(tally))
        steps = sorted((step, count) for (_, step), count in tally.items() if step)
        abstaining = sum(count for (given, step), count in tally.items() if step and not given.answerable)
        for name in ("exact", "f1"):
            best = running = float(abstaining)
            threshold = 0.0
            for step, count in steps:
                running += getattr(step, name) * count
                if running > best:
                    best, threshold = running, step.score
            scores |= {f"best_{name}": 100 * best / scores["total"], f"best_{name}_thresh": threshold}
        return scores

    def example_scores(self, outcome: ThresholdOutcome) -> dict[str, float]:
        """Returns SQuAD's scores of the prediction as it is written."""
        return self._squad.example_scores(outcome[0])

    def error(self, outcome: ThresholdOutcome) -> float:
        """Returns SQuAD's error of the prediction as it is written."""
        return self._squad.error(outcome[0])

    def settings(self, tally: Mapping[ThresholdOutcome, int]) -> dict[str, str]:
        """Returns SQuAD's settings."""
        return self._squad.settings(_squad_tally(tally))

    def warnings(self, tally: Mapping[ThresholdOutcome, int]) -> list[str]:
        """Returns SQuAD's warnings."""
        return self._squad.warnings(_squad_tally(tally))
