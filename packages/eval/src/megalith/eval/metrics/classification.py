"""Metrics for classes. A prediction names one class, or gives scores to all of them."""

import copy
import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self

from megalith.eval.errors import EvalError, quote, quote_some
from megalith.eval.metrics.base import (
    ClassCounts,
    Judge,
    Metric,
    check_labels_vary,
    only_label,
    undefined_warning,
)
from megalith.eval.metrics.class_scores import binary_classes, column_classes, find_scores
from megalith.eval.metrics.numbers import check_plain_numbers, read_number, without_spaces

AVERAGES = ("micro", "macro", "weighted", "binary")
DEFAULT_AVERAGES = {"accuracy": "micro", "f1": "micro", "average_precision": "macro"}


class ClassOutcome(NamedTuple):
    """One example's predicted class and its label."""

    prediction: str | None  # None if it is missing or unreadable.
    label: str
    column: int | None = None  # The label's place among the scores, if the predictions are scores.
    scores: tuple[float, ...] = ()  # Only average precision keeps them.


def _class_name(text: str) -> str:
    """Returns a class's name without spaces and in Unicode NFC."""
    return unicodedata.normalize("NFC", without_spaces(text))


def _comparison_key(text: str) -> str | float:
    """Returns a number's value or a name in lower case, so that 1.0 equals 1 and Yes equals yes."""
    return _class_name(text).casefold() if (number := read_number(text)) is None else number


class Classification(Metric[ClassOutcome]):
    """Computes accuracy, F1, average precision or Matthews' correlation, as `name` says."""

    reads_text = False
    _advice_for_names = "if classes have names, set labels_are_strings or list them in class_labels"

    def __init__(
        self,
        name: str,
        average: str | None,
        num_classes: int | None,
        class_labels: Sequence[str] | None,
        labels_are_strings: bool,
    ) -> None:
        self.keys = (name,)
        self._is_average_precision = name == "average_precision"
        self._given_average = average
        self._num_classes = num_classes
        self._labels_are_names = labels_are_strings or class_labels is not None
        self._declared: dict[str, int] | None = None
        if class_labels is not None:
            self._declared = {_class_name(str(label)): i for i, label in enumerate(class_labels)}
            if isinstance(class_labels, str) or not 2 <= len(self._declared) == len(class_labels):
                raise EvalError(f"class_labels must list two or more different labels, not {class_labels!r}")
            if num_classes not in (None, len(class_labels)):
                raise EvalError(
                    f"num_classes is {num_classes}, but class_labels has {len(class_labels)} entries; "
                    "make them agree, or leave num_classes out"
                )
        elif num_classes and not self._labels_are_names:
            self._declared = {str(i): i for i in range(num_classes)}

    @property
    def declared_classes(self) -> Collection[str]:
        """Returns the classes that the settings list, if any."""
        return self._declared or ()

    def for_labels(self, labels: Iterable[str]) -> Self:
        """Returns a metric that reads labels as names, if no class is declared and no label is a number."""
        if (
            self._labels_are_names
            or self._declared is not None
            or any(read_number(text) is not None for text in labels)
        ):
            return self
        named = copy.copy(self)
        named._labels_are_names = True
        return named

    @cached_property
    def _other_spellings(self) -> dict[str | float, str]:
        """Returns each declared class by its number and its name in any case, as training accepts them."""
        names = list(self.declared_classes)
        uses = Counter(map(_comparison_key, names))
        spellings = {_comparison_key(name): name for name in names if uses[_comparison_key(name)] == 1}
        if all(read_number(name) is None for name in names):
            spellings.update(enumerate(names))
        return spellings

    def _read_class(self, text: str) -> str | None:
        """Returns the class that a text names, or None if it is empty or should be an integer and is not."""
        if self._labels_are_names:
            return _class_name(text) or None
        value = read_number(text)
        return str(int(value)) if value is not None and value.is_integer() else None

    def outcome(self, prediction: str | None, references: Sequence[str]) -> ClassOutcome:
        """Returns the predicted class and the label, and raises if the label is not a valid class."""
        text = only_label(references)
        label = self._read_class(text)
        if not text.strip():
            raise EvalError("the label is empty; fill it in, or remove the example")
        if label is None:
            raise EvalError(f"the label {quote(text)} is not an integer; {self._advice_for_names}")
        if self._declared is not None and label not in self._declared:
            label = self._other_spellings.get(_comparison_key(text.strip().rstrip(".")), label)
        if self._declared is not None and label not in self._declared:
            setting = "class_labels" if self._labels_are_names else "num_classes"
            raise EvalError(
                f"the label {quote(text)} is not one of {quote_some(self._declared)}; "
                f"correct the label or {setting}"
            )
        return ClassOutcome(None if prediction is None else self._read_class(prediction), label)

    def check_labels(self, labels: Mapping[ClassOutcome, int]) -> None:
        """Raises if there are too many different labels, or too few for Matthews' correlation."""
        self._classes(labels)
        if self.keys[0] == "matthews_corr_coef":
            check_labels_vary(self.keys[0], [outcome.label for outcome in labels])

    def judge(
        self, predictions: Sequence[str | None], labels: Mapping[ClassOutcome, int]
    ) -> Judge[ClassOutcome]:
        """Returns the function that reads this system's predictions, as classes or as scores for the classes."""
        texts = Counter(text for text in predictions if text and not text.isspace())
        classes, is_declared = self._classes(labels), self._declared is not None
        pair = binary_classes(classes, is_declared)
        spellings = set(map(_comparison_key, pair or classes))
        scores = find_scores(
            texts,
            lambda text: _comparison_key(text) in spellings,
            is_binary=pair is not None,
            takes_integers=self._is_average_precision and len(classes) <= 2,
        )
        if scores or not self._labels_are_names:
            check_plain_numbers(texts)
        if not scores:
            return self._judge_by_name(texts, classes)

        width = len(next(iter(scores.values())))
        columns = column_classes(classes, is_declared, width)
        if width > 1:
            chosen = {text: columns[row.index(max(row))] for text, row in scores.items()}
        else:
            values = [scores[text][0] for text in predictions if text in scores]
            positives = sum(count for outcome, count in labels.items() if outcome.label == columns[1])
            threshold = self._threshold(values, positives, columns[1])
            chosen = {text: columns[row[0] > threshold] for text, row in scores.items()}
        positions = {name: column for column, name in enumerate(columns)}

        def scored(prediction: str | None, references: Sequence[str]) -> ClassOutcome:
            """Returns an example's outcome, with its label's position and, for average precision, its scores."""
            label, text = self.outcome(None, references).label, prediction or ""
            kept = scores.get(text, (-math.inf,) * width) if self._is_average_precision else ()
            return ClassOutcome(chosen.get(text), label, positions[label], kept)

        return scored

    def _threshold(self, values: list[float], positives: int, positive: str) -> float:
        """Returns the value above which a single score means the positive class."""
        if self._is_average_precision:
            if not positives:
                raise EvalError(
                    f"no label is {quote(positive)}, the positive class, so average_precision is undefined; "
                    "add such examples, or put the positive class second in class_labels"
                )
            # Here it only marks examples as right or wrong. A perfect ranking has the positives on top.
            return max(sorted(values)[:-positives], default=-math.inf)
        if not 0 <= min(values) <= max(values) <= 1:
            raise EvalError(
                f"the predictions are scores from {min(values):g} to {max(values):g}, whose threshold is not "
                "known; give classes or probabilities, or set the metric (--metric) to average_precision"
            )
        return 0.5

    def _judge_by_name(self, texts: Counter[str], classes: Collection[str]) -> Judge[ClassOutcome]:
        """Returns a judge that reads Yes as yes and 1.0 as 1, unless only that tells two classes apart."""
        kinds = [{read_number(text) is None for text in side} for side in (texts, classes)]
        # A few values that recur are classes under other names, and not the random output of a weak model.
        if kinds[0].isdisjoint(kinds[1]) and 0 < len(texts) <= max(len(classes), texts.total() / 2):
            raise EvalError(
                f"the predictions ({quote_some(texts, 3)}) are not written like the labels "
                f"({quote_some(classes, 3)}); give both as names, or both as numbers, or list the names in the "
                "order of their numbers in class_labels"
            )
        uses = Counter(map(_comparison_key, classes))
        meant = {_comparison_key(name): name for name in classes if uses[_comparison_key(name)] == 1}
        respelled: dict[str | None, str] = {text: meant.get(_comparison_key(text), text) for text in texts}
        return lambda prediction, references: self.outcome(respelled.get(prediction), references)

    def _classes(self, tally: Mapping[ClassOutcome, int]) -> dict[str, int]:
        """Returns the index of each known class: those declared, or else those of the labels and the scores."""
        if self._declared is not None:
            return self._declared
        found = sorted({outcome.label for outcome in tally})
        if self._num_classes and len(found) > self._num_classes:
            raise EvalError(
                f"num_classes is {self._num_classes}, but there are {len(found):,} different labels "
                f"({quote_some(found)}); correct the labels or num_classes"
            )
        chosen = {
            outcome.prediction for outcome in tally if outcome.column is not None and outcome.prediction
        }
        return {label: i for i, label in enumerate(sorted({*found, *chosen}))}

    def _unknown(self, tally: Mapping[ClassOutcome, int]) -> dict[ClassOutcome, int]:
        """Returns the part of the tally whose predictions are no known class."""
        classes = self._classes(tally)
        return {outcome: count for outcome, count in tally.items() if outcome.prediction not in classes}

    def _indices(self, tally: Mapping[ClassOutcome, int]) -> tuple[list[tuple[int, int]], int]:
        """Returns each outcome as two class indices, and the number of classes, which is the index of "unknown"."""
        classes = self._classes(tally)
        if self.keys[0] == "f1" and self._declared is None and self._num_classes is None:
            # As in scikit-learn, a class that is only ever predicted enters the macro average with 0.
            seen = dict.fromkeys([*classes, *(each.prediction for each in tally if each.prediction)])
            classes = {name: i for i, name in enumerate(seen)}
        known = max(len(classes), 2)  # Even if only one class occurs, the task has two.
        return [(classes.get(each.prediction or "", known), classes[each.label]) for each in tally], known

    def _average(self, tally: Mapping[ClassOutcome, int]) -> str | None:
        """Returns how the classes' scores are averaged, or None if the metric has no average."""
        if self.keys[0] not in DEFAULT_AVERAGES:
            return None
        # The micro average of a single column of scores is that column's own.
        if self._given_average in (None, "micro") and len(next(iter(tally)).scores) == 1:
            return "binary"
        return self._given_average or DEFAULT_AVERAGES[self.keys[0]]

    def summarize(self, tally: Mapping[ClassOutcome, int]) -> dict[str, float]:
        """Returns the score, and counts the examples and the unknown predictions."""
        from megalith.eval.metrics.formulas import average_precision, class_score

        counts, average = list(tally.values()), self._average(tally)
        if average and next(iter(tally)).scores:
            rows = [_both_classes(outcome.scores) for outcome in tally]
            score = average_precision(rows, [outcome.column or 0 for outcome in tally], counts, average)
        else:
            pairs, known = self._indices(tally)
            score = class_score(self.keys[0], pairs, counts, known, average)
        return {
            self.keys[0]: score,
            "total": sum(counts),
            "unknown_predictions": sum(self._unknown(tally).values()),
        }

    def class_counts(self, tally: Mapping[ClassOutcome, int]) -> ClassCounts:
        """Counts each class's examples. A missing or unreadable prediction belongs to no class."""
        counts = ClassCounts()
        for (prediction, label, *_), times in tally.items():
            counts.add([label] * (prediction == label), [prediction] if prediction else [], [label], times)
        return counts

    def example_scores(self, outcome: ClassOutcome) -> dict[str, float]:
        """Returns whether the prediction is correct, as 1 or 0."""
        return {"correct": 1 - self.error(outcome)}

    def error(self, outcome: ClassOutcome) -> float:
        """Returns 1 for a wrong prediction and 0 for a right one."""
        return float(outcome.prediction != outcome.label)

    def settings(self, tally: Mapping[ClassOutcome, int]) -> dict[str, str]:
        """Returns the average, if the metric has one."""
        return {"average": average} if (average := self._average(tally)) else {}

    def warnings(self, tally: Mapping[ClassOutcome, int]) -> list[str]:
        """Returns warnings of unknown predictions, and of a correlation that is undefined."""
        found = []
        columns = zip(*self._indices(tally)[0], strict=True)
        if self.keys[0] == "matthews_corr_coef" and any(len(set(column)) < 2 for column in columns):
            found.append(undefined_warning(self.keys[0]))
        if unknown := self._unknown(tally):
            texts = dict.fromkeys(outcome.prediction for outcome in unknown if outcome.prediction)
            found.append(
                f"{sum(unknown.values()):,} of {sum(tally.values()):,} predictions are no known label "
                "and count as wrong" + (f": {quote_some(texts, 3)}." if texts else ".")
            )
        return found


def _both_classes(scores: tuple[float, ...]) -> tuple[float, ...]:
    """Returns a single score with its negative for the other class. An unreadable one ranks last for both."""
    if len(scores) > 1:
        return scores
    return (-scores[0] if math.isfinite(scores[0]) else -math.inf), scores[0]
