"""What every metric provides.

A metric reduces each example to a small hashable *outcome* and computes its scores from a *tally*, which
counts how often each outcome occurred. Outcomes repeat, so a tally stays small however long the file is, and
a bootstrap resample is just another set of counts.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

Outcome = TypeVar("Outcome", bound=Hashable)


class Metric(ABC, Generic[Outcome]):
    keys: tuple[str, ...]
    higher_is_better = True  # A metric that measures an error sets this to False.

    @abstractmethod
    def outcome(self, prediction: str | None, references: Sequence[str]) -> Outcome:
        """Judges one example. None is a missing prediction. Raises EvalError for unusable references."""

    @abstractmethod
    def summarize(self, tally: Mapping[Outcome, int]) -> dict[str, float]:
        """The scores named by `keys`, `total`, and any further counts. A count in the tally may be 0."""

    @abstractmethod
    def example_scores(self, outcome: Outcome) -> dict[str, float]:
        """The scores of one example."""

    @abstractmethod
    def error(self, outcome: Outcome) -> float:
        """How wrong one example is; 0 if it is right."""

    def settings(self) -> dict[str, str]:
        """The rules in effect, for a report to name."""
        return {}

    def warnings(self, tally: Mapping[Outcome, int]) -> list[str]:
        """Reasons to distrust the scores."""
        return []
