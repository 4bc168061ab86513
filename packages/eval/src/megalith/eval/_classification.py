"""Metrics for classes. A prediction names one class, or gives scores to all of them."""

import copy
import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self

from megalith.eval._class_scores import binary_classes, column_classes, find_scores
from megalith.eval._errors import EvalError, quote, quote_some
from megalith.eval._metric import Judge, Metric, check_labels_vary, only_label, undefined
from megalith.eval._numbers import check_spelling, read_number, squeeze

AVERAGES = ("micro", "macro", "weighted", "binary")
DEFAULT_AVERAGES = {"accuracy": "micro", "f1": "micro", "average_precision": "macro"}


class ClassOutcome(NamedTuple):
    prediction: str | None  # None if it is missing or unreadable.
    label: str
    column: int | None = None  # The label's place among the scores, if the predictions are scores.
    scores: tuple[float, ...] = ()  # Only average precision keeps them.


def _name(text: str) -> str:
    return unicodedata.normalize("NFC", squeeze(text))


def _loosely(text: str) -> str | float:
    return _name(text).casefold() if (number := read_number(text)) is None else number


class Classification(Metric[ClassOutcome]):
    reads_text = False
    _names_fix = "if classes have names, set labels_are_strings or list them in class_labels"

    def __init__(
        self,
        name: str,
        average: str | None,
        num_classes: int | None,
        class_labels: Sequence[str] | None,
        labels_are_strings: bool,
    ) -> None:
        self.keys = (name,)
        self._ranks = name == "average_precision"
        self._given_average = average
        self._num_classes = num_classes
        self._strings = labels_are_strings or class_labels is not None
        self._declared: dict[str, int] | None = None
        if class_labels is not None:
            self._declared = {_name(str(label)): i for i, label in enumerate(class_labels)}
            if isinstance(class_labels, str) or not 2 <= len(self._declared) == len(class_labels):
                raise EvalError(f"class_labels must list two or more different labels, not {class_labels!r}")
            if num_classes not in (None, len(class_labels)):
                raise EvalError(
                    f"num_classes is {num_classes}, but class_labels has {len(class_labels)} entries; "
                    "make them agree, or leave num_classes out"
                )
        elif num_classes and not self._strings:
            self._declared = {str(i): i for i in range(num_classes)}

    @property
    def declared_classes(self) -> Collection[str]:
        return self._declared or ()

    def for_labels(self, labels: Iterable[str]) -> Self:
        """One that reads names, if no class is declared and none of a file's labels is a number."""
        if (
            self._strings
            or self._declared is not None
            or any(read_number(text) is not None for text in labels)
        ):
            return self
        named = copy.copy(self)
        named._strings = True
        return named

    @cached_property
    def _other_spellings(self) -> dict[str | float, str]:
        """As in training, a label may be a declared class in another case, or that class's number."""
        names = list(self.declared_classes)
        uses = Counter(map(_loosely, names))
        numbers = dict(enumerate(names)) if all(read_number(name) is None for name in names) else {}
        return {**numbers, **{_loosely(name): name for name in names if uses[_loosely(name)] == 1}}  # type: ignore[dict-item]

    def _read(self, text: str) -> str | None:
        if self._strings:
            return _name(text) or None
        value = read_number(text)
        return str(int(value)) if value is not None and value.is_integer() else None

    def outcome(self, prediction: str | None, references: Sequence[str]) -> ClassOutcome:
        text = only_label(references)
        label = self._read(text)
        if not text.strip():
            raise EvalError("the label is empty; fill it in, or remove the example")
        if label is None:
            raise EvalError(f"the label {quote(text)} is not an integer; {self._names_fix}")
        if self._declared is not None and label not in self._declared:
            label = self._other_spellings.get(_loosely(text.strip().rstrip(".")), label)
        if self._declared is not None and label not in self._declared:
            setting = "class_labels" if self._strings else "num_classes"
            raise EvalError(
                f"the label {quote(text)} is not one of {quote_some(self._declared)}; "
                f"correct the label or {setting}"
            )
        return ClassOutcome(None if prediction is None else self._read(prediction), label)

    def check_labels(self, labels: Mapping[ClassOutcome, int]) -> None:
        self._classes(labels)
        if self.keys[0] == "matthews_corr_coef":
            check_labels_vary(self.keys[0], [outcome.label for outcome in labels])

    def judge(
        self, predictions: Sequence[str | None], labels: Mapping[ClassOutcome, int]
    ) -> Judge[ClassOutcome]:
        texts = Counter(text for text in predictions if text and not text.isspace())
        classes, is_declared = self._classes(labels), self._declared is not None
        pair = binary_classes(classes, is_declared)
        spellings = set(map(_loosely, pair or classes))
        scores = find_scores(
            texts,
            lambda text: _loosely(text) in spellings,
            is_binary=pair is not None,
            takes_integers=self._ranks and len(classes) <= 2,
        )
        if scores or not self._strings:
            check_spelling(texts)
        if not scores:
            return self._by_name(texts, classes)

        width = len(next(iter(scores.values())))
        columns = column_classes(classes, is_declared, width)
        if width > 1:
            chosen = {text: columns[row.index(max(row))] for text, row in scores.items()}
        else:
            values = [scores[text][0] for text in predictions if text in scores]
            positives = sum(count for outcome, count in labels.items() if outcome.label == columns[1])
            cut = self._cut(values, positives, columns[1])
            chosen = {text: columns[row[0] > cut] for text, row in scores.items()}
        positions = {name: column for column, name in enumerate(columns)}

        def scored(prediction: str | None, references: Sequence[str]) -> ClassOutcome:
            label, text = self.outcome(None, references).label, prediction or ""
            kept = scores.get(text, (-math.inf,) * width) if self._ranks else ()
            return ClassOutcome(chosen.get(text), label, positions[label], kept)

        return scored

    def _cut(self, values: list[float], positives: int, positive: str) -> float:
        """The single score above which a prediction is the positive class."""
        if self._ranks:
            if not positives:
                raise EvalError(
                    f"no label is {quote(positive)}, the positive class, so average_precision is undefined; "
                    "add such examples, or put the positive class second in class_labels"
                )
            # It only marks examples as right or wrong: a perfect ranking has the positives on top.
            return max(sorted(values)[:-positives], default=-math.inf)
        if not 0 <= min(values) <= max(values) <= 1:
            raise EvalError(
                f"the predictions are scores from {min(values):g} to {max(values):g}, whose threshold is not "
                "known; give classes or probabilities, or set the metric (--metric) to average_precision"
            )
        return 0.5

    def _by_name(self, texts: Counter[str], classes: Collection[str]) -> Judge[ClassOutcome]:
        """Reads Yes as yes and 1.0 as 1, unless that is all that tells two classes apart."""
        kinds = [{read_number(text) is None for text in side} for side in (texts, classes)]
        # A few values that recur are classes under other names, and not a weak model's babble.
        if kinds[0].isdisjoint(kinds[1]) and 0 < len(texts) <= max(len(classes), texts.total() / 2):
            raise EvalError(
                f"the predictions ({quote_some(texts, 3)}) are not written like the labels "
                f"({quote_some(classes, 3)}); give both as names, or both as numbers, or list the names in the "
                "order of their numbers in class_labels"
            )
        uses = Counter(map(_loosely, classes))
        meant = {_loosely(name): name for name in classes if uses[_loosely(name)] == 1}
        respelled: dict[str | None, str] = {text: meant.get(_loosely(text), text) for text in texts}
        return lambda prediction, references: self.outcome(respelled.get(prediction), references)

    def _classes(self, tally: Mapping[ClassOutcome, int]) -> dict[str, int]:
        """The index of each known class: those declared, or else those among the labels or chosen by a score."""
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
        classes = self._classes(tally)
        return {outcome: count for outcome, count in tally.items() if outcome.prediction not in classes}

    def _indices(self, tally: Mapping[ClassOutcome, int]) -> tuple[list[tuple[int, int]], int]:
        """Each outcome as two class indices, and the number of classes, which is the index of "unknown"."""
        classes = self._classes(tally)
        if self.keys[0] == "f1" and self._declared is None and self._num_classes is None:
            # As in scikit-learn, a class that is only ever predicted enters the macro average with 0.
            seen = dict.fromkeys([*classes, *(each.prediction for each in tally if each.prediction)])
            classes = {name: i for i, name in enumerate(seen)}
        known = max(len(classes), 2)  # A lone class has its opposite.
        return [(classes.get(each.prediction or "", known), classes[each.label]) for each in tally], known

    def _average(self, tally: Mapping[ClassOutcome, int]) -> str | None:
        if self.keys[0] not in DEFAULT_AVERAGES:
            return None
        # The micro average of a single column of scores is that column's own.
        if self._given_average in (None, "micro") and len(next(iter(tally)).scores) == 1:
            return "binary"
        return self._given_average or DEFAULT_AVERAGES[self.keys[0]]

    def summarize(self, tally: Mapping[ClassOutcome, int]) -> dict[str, float]:
        from megalith.eval._arithmetic import average_precision, class_score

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

    def example_scores(self, outcome: ClassOutcome) -> dict[str, float]:
        return {"correct": 1 - self.error(outcome)}

    def error(self, outcome: ClassOutcome) -> float:
        return float(outcome.prediction != outcome.label)

    def settings(self, tally: Mapping[ClassOutcome, int]) -> dict[str, str]:
        return {"average": average} if (average := self._average(tally)) else {}

    def warnings(self, tally: Mapping[ClassOutcome, int]) -> list[str]:
        found = []
        columns = zip(*self._indices(tally)[0], strict=True)
        if self.keys[0] == "matthews_corr_coef" and any(len(set(column)) < 2 for column in columns):
            found.append(undefined(self.keys[0]))
        if unknown := self._unknown(tally):
            texts = dict.fromkeys(outcome.prediction for outcome in unknown if outcome.prediction)
            found.append(
                f"{sum(unknown.values()):,} of {sum(tally.values()):,} predictions are no known label "
                "and count as wrong" + (f": {quote_some(texts, 3)}." if texts else ".")
            )
        return found


def _both_classes(scores: tuple[float, ...]) -> tuple[float, ...]:
    """Gives a single score its opposite. An unreadable prediction stays last for either class."""
    if len(scores) > 1:
        return scores
    return (-scores[0] if math.isfinite(scores[0]) else -math.inf), scores[0]
