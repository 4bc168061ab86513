"""Metrics for multi-label classification, where an example has any number of labels, or none."""

import copy
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from megalith.eval.errors import EvalError, UnusablePrediction, quote, quote_some
from megalith.eval.metrics.base import ClassCounts, Judge, ListText, Metric
from megalith.eval.metrics.numbers import read_number


class SetOutcome(NamedTuple):
    """One example's predicted labels and its true ones, and whether its prediction is missing."""

    predicted: frozenset[str]
    wanted: frozenset[str]
    unknown: bool = False


class LabelSets(Metric[SetOutcome]):
    """Compares sets of labels.

    `name` is micro_f1, which also gives the macro `f1`; or f1, with that `average`; or accuracy, the share of examples
    whose whole set is right. A label that is neither wanted nor predicted stays out of a macro average.
    """

    reads_text = False
    needs_all_labels = True

    def __init__(self, name: str, average: str | None, class_labels: Sequence[str] | None) -> None:
        self.keys = ("f1", name) if name == "micro_f1" else (name,)
        self._average = "macro" if name == "micro_f1" else average or "micro"
        self.declared_classes = [_tidy(str(label)) for label in class_labels or ()]
        self._spellings = _spellings(self.declared_classes)
        if all(read_number(label) is None for label in self.declared_classes):
            self._spellings |= {str(number): label for number, label in enumerate(self.declared_classes)}

    def for_labels(self, labels: Iterable[str]) -> Self:
        """Returns a metric that reads a predicted label in another case as the one among these labels."""
        if self.declared_classes:
            return self
        known = copy.copy(self)
        known._spellings = _spellings(set(map(_tidy, set(labels))))
        return known

    def outcome(self, prediction: str | None, references: Sequence[str]) -> SetOutcome:
        """Returns both sets. A prediction is a `ListText`, or else one label. Raises for an undeclared true label."""
        wanted = self._read(references)
        if self.declared_classes and (unknown := wanted - self._spellings.keys()):
            raise EvalError(
                f"the label {quote(min(unknown))} is not one of {quote_some(self.declared_classes)}; "
                "correct the label or class_labels"
            )
        if prediction is None:
            return SetOutcome(frozenset(), wanted, unknown=True)
        predicted = self._read(prediction.items if isinstance(prediction, ListText) else [prediction])
        if any((read_number(label) or 0) % 1 for label in predicted - self._spellings.keys()):
            raise UnusablePrediction("the prediction has probabilities; list the predicted labels instead")
        return SetOutcome(predicted, wanted)

    def judge(self, predictions: Sequence[str | None], labels: Mapping[SetOutcome, int]) -> Judge[SetOutcome]:
        """Returns `outcome`, and raises if one side has the classes' names and the other their numbers."""
        lists = (text.items if isinstance(text, ListText) else [text] for text in predictions if text)
        sides = (
            self._read({label for items in lists for label in items}),
            {label for outcome in labels for label in outcome.wanted},
        )
        are_names = [{read_number(label) is None for label in side} for side in sides]
        if all(sides) and are_names[0].isdisjoint(are_names[1]):
            raise EvalError(
                f"the predictions ({quote_some(sorted(sides[0]), 3)}) are not written like the labels "
                f"({quote_some(sorted(sides[1]), 3)}); list the names in the order of their numbers in class_labels"
            )
        return self.outcome

    def summarize(self, tally: Mapping[SetOutcome, int]) -> dict[str, float]:
        """Returns the scores that `keys` names, and counts the examples and the unknown predictions."""
        counts, total = self.class_counts(tally), sum(tally.values())
        classes = counts.report().values()
        weights = [one["support"] if self._average == "weighted" else 1 for one in classes]
        mean = sum(one["f1"] * weight for one, weight in zip(classes, weights, strict=True)) / max(
            1, sum(weights)
        )
        scores = {
            "micro_f1": counts.micro()[2],
            "f1": counts.micro()[2] if self._average == "micro" else mean,
            "accuracy": sum(times for outcome, times in tally.items() if not self.error(outcome)) / total,
        }
        unknown = sum(times for outcome, times in tally.items() if outcome.unknown)
        return {key: scores[key] for key in self.keys} | {"total": total, "unknown_predictions": unknown}

    def class_counts(self, tally: Mapping[SetOutcome, int]) -> ClassCounts:
        """Counts each label's examples."""
        counts = ClassCounts()
        for (predicted, wanted, _), times in tally.items():
            counts.add(predicted & wanted, predicted, wanted, times)
        return counts

    def example_scores(self, outcome: SetOutcome) -> dict[str, float]:
        """Returns how many labels were found, missed and made up."""
        predicted, wanted, _ = outcome
        parts = {"found": predicted & wanted, "missed": wanted - predicted, "spurious": predicted - wanted}
        return {name: float(len(labels)) for name, labels in parts.items()}

    def error(self, outcome: SetOutcome) -> float:
        """Returns the number of labels that were missed or made up. A missing prediction is never right."""
        return len(outcome.predicted ^ outcome.wanted) or float(outcome.unknown)

    def settings(self, tally: Mapping[SetOutcome, int]) -> dict[str, str]:
        """Returns the average of the metric f1."""
        return {"average": self._average} if self.keys == ("f1",) else {}

    def _read(self, texts: Iterable[str]) -> frozenset[str]:
        """Returns the labels that some texts name, each in its known spelling."""
        known = self._spellings
        return frozenset(
            known.get(label) or known.get(label.casefold(), label) for text in texts if (label := _tidy(text))
        )


def _tidy(text: str) -> str:
    """Returns a label without the space around it, in Unicode NFC, and as 1 if it is 1.0."""
    text = unicodedata.normalize("NFC", text.strip())
    return text.removesuffix(".0") if text.removesuffix(".0").isdecimal() else text


def _spellings(labels: Iterable[str]) -> dict[str, str]:
    """Returns each label by its own spelling, and by its lower case unless another label has the same."""
    exact = {label: label for label in labels}
    uses = Counter(label.casefold() for label in exact)
    return {label.casefold(): label for label in exact if uses[label.casefold()] == 1} | exact
