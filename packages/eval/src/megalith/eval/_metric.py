"""What every metric provides.

A metric reduces each example to a small hashable *outcome* and computes its scores from a *tally*, which
counts how often each outcome occurred. Outcomes repeat, so a tally stays small however long the file is, and
a bootstrap resample is just another set of counts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, Self, TypeVar

from megalith.eval._errors import EvalError, quote

Outcome = TypeVar("Outcome", bound=Hashable)
Judge = Callable[[str | None, Sequence[str]], Outcome]


class Metric(ABC, Generic[Outcome]):
    keys: tuple[str, ...]
    higher_is_better = True  # A metric that measures an error sets this to False.
    reads_text = True  # Otherwise a label is a class or a number, and cannot be empty.
    reads_tags = False  # If so, the references are the tags of one label, and not alternatives.
    needs_all_labels = False  # If so, `for_labels` must see them before any example is judged.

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

    def for_labels(self, labels: Iterable[str]) -> Self:
        """Returns the metric to use for a file with these labels."""
        return self

    def check_labels(self, labels: Mapping[Outcome, int]) -> None:
        """Raises EvalError if the labels as a whole, tallied without predictions, allow no score."""

    def judge(self, predictions: Sequence[str | None], labels: Mapping[Outcome, int]) -> Judge[Outcome]:
        """What takes the place of `outcome` for one system, since only its whole column shows what a number is.

        Raises EvalError if only the user can say how to read the predictions.
        """
        return self.outcome

    def settings(self, tally: Mapping[Outcome, int]) -> dict[str, str]:
        """The rules in effect, for a report to name."""
        return {}

    def warnings(self, tally: Mapping[Outcome, int]) -> list[str]:
        """Reasons to distrust the scores."""
        return []


def only_label(references: Sequence[str]) -> str:
    if len(references) != 1:
        raise EvalError(
            f"there are {len(references)} labels, but this metric takes exactly one; "
            "keep one, or set the metric (--metric) to squad or exact_string_match"
        )
    return references[0]


def some_references(references: Sequence[str]) -> Sequence[str]:
    if len(references) == 0:
        raise EvalError("the list of references is empty; give at least one text, or remove the example")
    return references


def check_labels_vary(name: str, labels: Sequence[object]) -> None:
    if len(set(labels)) == 1:
        raise EvalError(
            f"every label is {quote(labels[0])}, so {name} is undefined for any predictions; "
            "give labels that differ, or choose another metric (--metric)"
        )


def precision_recall_f1(hits: int, predicted: int, wanted: int) -> tuple[float, float, float]:
    """Each is 0 where it would divide by 0, as in scikit-learn and seqeval."""
    return hits / max(predicted, 1), hits / max(wanted, 1), 2 * hits / max(predicted + wanted, 1)


def undefined(name: str) -> str:
    return f"{name} is undefined, since all predictions or all labels are equal. It is reported as 0."
