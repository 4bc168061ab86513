"""What every metric provides.

A metric reduces each example to a small hashable *outcome* and computes its scores from a *tally*, which
counts how often each outcome occurred. Outcomes repeat, so a tally stays small however long the file is, and
a bootstrap resample is just another set of counts.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, Self, TypeVar

from megalith.eval.errors import EvalError, quote

Outcome = TypeVar("Outcome", bound=Hashable)
Judge = Callable[[str | None, Sequence[str]], Outcome]


class ListText(str):
    """A prediction that is a list. It is the text that a CSV cell would hold, and keeps its items."""

    items: Sequence[str]

    @classmethod
    def of(cls, items: Sequence[str]) -> Self:
        """Returns the text for these items."""
        text = cls(f"[{', '.join(items)}]")
        text.items = items
        return text


class ClassCounts:
    """Counts how often each class was predicted, how often it was wanted, and how often both."""

    def __init__(self) -> None:
        self.hits, self.predicted, self.wanted = Counter[str](), Counter[str](), Counter[str]()

    def add(self, hits: Iterable[str], predicted: Iterable[str], wanted: Iterable[str], times: int) -> None:
        """Adds the classes of an outcome that occurred so many times."""
        for counter, names in ((self.hits, hits), (self.predicted, predicted), (self.wanted, wanted)):
            for name in names if times else ():
                counter[name] += times

    def micro(self) -> tuple[float, float, float]:
        """Returns precision, recall and F1 over all classes together."""
        return precision_recall_f1(self.hits.total(), self.predicted.total(), self.wanted.total())

    def report(self) -> dict[str, dict[str, float]]:
        """Returns the `precision`, `recall`, `f1` and `support` of each class that occurs, in the names' order."""
        report = {}
        for name in sorted({*self.predicted, *self.wanted}, key=_numbers_by_value):
            scores = precision_recall_f1(self.hits[name], self.predicted[name], self.wanted[name])
            report[name] = dict(zip(("precision", "recall", "f1"), scores, strict=True))
            report[name]["support"] = self.wanted[name]
        return report


def _numbers_by_value(name: str) -> tuple[int, str]:
    """Returns a sorting key that puts 2 before 10."""
    return len(name) if name.isdecimal() else 0, name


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

    def class_counts(self, tally: Mapping[Outcome, int]) -> ClassCounts | None:
        """Returns the counts behind a report for each class, or None if the metric has no classes."""
        return None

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
