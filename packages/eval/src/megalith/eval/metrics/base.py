"""What every metric provides.

A metric reduces each example to a small hashable *outcome* and computes its scores from a *tally*, which
counts how often each outcome occurred. Outcomes repeat, so a tally stays small however long the file is, and
a bootstrap resample is just another set of counts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, Self, TypeVar

from megalith.eval.errors import EvalError, quote

Outcome = TypeVar("Outcome", bound=Hashable)
Judge = Callable[[str | None, Sequence[str]], Outcome]


class Metric(ABC, Generic[Outcome]):
    """The base class of all metrics. `keys` names its headline scores."""

    keys: tuple[str, ...]
    higher_is_better = True  # A metric that measures an error sets this to False.
    reads_text = True  # Otherwise a label is a class or a number, and cannot be empty.
    reads_tags = False  # If so, the references are the tags of one label, and not alternatives.
    needs_all_labels = False  # If so, `for_labels` must see them before any example is judged.

    @abstractmethod
    def outcome(self, prediction: str | None, references: Sequence[str]) -> Outcome:
        """Returns one example's outcome. None is a missing prediction. Raises EvalError for unusable references."""

    @abstractmethod
    def summarize(self, tally: Mapping[Outcome, int]) -> dict[str, float]:
        """Returns the scores named by `keys`, `total`, and any further counts. A count in the tally may be 0."""

    @abstractmethod
    def example_scores(self, outcome: Outcome) -> dict[str, float]:
        """Returns the scores of one example."""

    @abstractmethod
    def error(self, outcome: Outcome) -> float:
        """Returns how wrong one example is, which is 0 if it is right."""

    def for_labels(self, labels: Iterable[str]) -> Self:
        """Returns the metric to use for a file with these labels."""
        return self

    def check_labels(self, labels: Mapping[Outcome, int]) -> None:
        """Raises EvalError if the labels as a whole, tallied without predictions, allow no score."""

    def judge(self, predictions: Sequence[str | None], labels: Mapping[Outcome, int]) -> Judge[Outcome]:
        """Returns the function that gives one system's outcomes, in place of `outcome`.

        Only all of a system's predictions together show whether its numbers are classes or scores. Raises EvalError
        if only the user can say how to read them.
        """
        return self.outcome

    def settings(self, tally: Mapping[Outcome, int]) -> dict[str, str]:
        """Returns the settings in effect, for the report to show."""
        return {}

    def warnings(self, tally: Mapping[Outcome, int]) -> list[str]:
        """Returns any reasons to distrust the scores."""
        return []


def only_label(references: Sequence[str]) -> str:
    """Returns an example's label, and raises unless it has exactly one."""
    if len(references) != 1:
        raise EvalError(
            f"there are {len(references)} labels, but this metric takes exactly one; "
            "keep one, or set the metric (--metric) to squad or exact_string_match"
        )
    return references[0]


def require_references(references: Sequence[str]) -> Sequence[str]:
    """Returns an example's references, and raises if it has none."""
    if len(references) == 0:
        raise EvalError("the list of references is empty; give at least one text, or remove the example")
    return references


def check_labels_vary(name: str, labels: Sequence[object]) -> None:
    """Raises if all labels are equal, which leaves a correlation undefined."""
    if len(set(labels)) == 1:
        raise EvalError(
            f"every label is {quote(labels[0])}, so {name} is undefined for any predictions; "
            "give labels that differ, or choose another metric (--metric)"
        )


def precision_recall_f1(hits: int, predicted: int, wanted: int) -> tuple[float, float, float]:
    """Returns precision, recall and F1. Each is 0 where it would divide by 0, as in scikit-learn and seqeval."""
    return hits / max(predicted, 1), hits / max(wanted, 1), 2 * hits / max(predicted + wanted, 1)


def undefined_warning(name: str) -> str:
    """Returns the warning for a correlation that is undefined."""
    return f"{name} is undefined, since all predictions or all labels are equal. It is reported as 0."
