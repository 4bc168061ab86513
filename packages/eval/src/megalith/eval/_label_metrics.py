"""Metrics that read each text as one class or one number. torchmetrics does the arithmetic."""

import math
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec

from megalith.eval._errors import EvalError, quote, quote_some
from megalith.eval._metric import Metric

AVERAGES = ("micro", "macro", "weighted")
DEFAULT_AVERAGES = {"accuracy": "micro", "f1": "micro", "average_precision": "macro"}

# (prediction, label). A prediction that is missing or unreadable is None.
ClassOutcome = tuple[str | None, str]
NumberOutcome = tuple[float | None, float]


def require_torchmetrics(what: str) -> None:
    if find_spec("torchmetrics") is None:
        raise EvalError(
            f"{what} needs torchmetrics, which is not installed. "
            "Run `pip install torchmetrics`, or install megalith-eval with its [torchmetrics] extra."
        )


def _squeeze(text: str) -> str:
    """Decoders put spaces inside labels ("not _ entailment", "3. 5"), so spaces never count."""
    return "".join(text.split())


def _number(text: str) -> float | None:
    try:
        value = float(_squeeze(text))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _only(references: Sequence[str]) -> str:
    if len(references) != 1:
        raise EvalError(
            f"there are {len(references)} labels, but this metric takes exactly one; "
            "keep one, or use the metric squad or exact_string_match"
        )
    return references[0]


def _has_constant_column(pairs: Sequence[tuple[float, float]], counts: Iterable[int]) -> bool:
    present = [pair for pair, count in zip(pairs, counts, strict=True) if count]
    return any(len(set(column)) < 2 for column in zip(*present, strict=True))


def _undefined(name: str) -> str:
    return f"{name} is undefined, since all predictions or all labels are equal. It is reported as 0."


class Classification(Metric[ClassOutcome]):
    def __init__(
        self,
        name: str,
        average: str | None,
        num_classes: int | None,
        class_labels: Sequence[str] | None,
        labels_are_strings: bool,
    ) -> None:
        require_torchmetrics(f"The metric {name}")
        self.keys = (name,)
        self._average = (average or DEFAULT_AVERAGES[name]) if name in DEFAULT_AVERAGES else None
        self._num_classes = num_classes
        self._strings = labels_are_strings or class_labels is not None
        self._declared: dict[str, int] | None = None
        if class_labels is not None:
            self._declared = {_squeeze(str(label)): i for i, label in enumerate(class_labels)}
            if isinstance(class_labels, str) or not 2 <= len(self._declared) == len(class_labels):
                raise EvalError(f"class_labels must list two or more different labels, not {class_labels!r}")
            if num_classes not in (None, len(class_labels)):
                raise EvalError(
                    f"num_classes is {num_classes}, but class_labels has {len(class_labels)} entries; "
                    "make them agree, or leave num_classes out"
                )
        elif num_classes and not self._strings:
            self._declared = {str(i): i for i in range(num_classes)}

    def _read(self, text: str) -> str | None:
        if self._strings:
            return _squeeze(text) or None
        value = _number(text)
        return str(int(value)) if value is not None and value.is_integer() else None

    def outcome(self, prediction: str | None, references: Sequence[str]) -> ClassOutcome:
        text = _only(references)
        label = self._read(text)
        if not text.strip():
            raise EvalError("the label is empty; fill it in, or remove the example")
        if label is None:
            raise EvalError(
                f"the label {quote(text)} is not an integer; "
                "if classes have names, set labels_are_strings or list them in class_labels"
            )
        if self._declared is not None and label not in self._declared:
            setting = "class_labels" if self._strings else "num_classes"
            raise EvalError(
                f"the label {quote(text)} is not one of {quote_some(self._declared)}; "
                f"correct the label or {setting}"
            )
        return None if prediction is None else self._read(prediction), label

    def classes(self, tally: Mapping[ClassOutcome, int]) -> dict[str, int]:
        """The index of each known label: those declared, or else those that occur."""
        if self._declared is not None:
            return self._declared
        found = sorted({label for _, label in tally})
        if self._num_classes and len(found) > self._num_classes:
            raise EvalError(
                f"num_classes is {self._num_classes}, but there are {len(found):,} different labels "
                f"({quote_some(found)}); correct the labels or num_classes"
            )
        return {label: i for i, label in enumerate(found)}

    def _unknown(self, tally: Mapping[ClassOutcome, int]) -> dict[ClassOutcome, int]:
        classes = self.classes(tally)
        return {outcome: count for outcome, count in tally.items() if outcome[0] not in classes}

    def _indices(self, tally: Mapping[ClassOutcome, int]) -> tuple[list[tuple[int, int]], int]:
        """Each outcome as two class indices, and the number of classes, which is the index of "unknown"."""
        classes = self.classes(tally)
        known = max(len(classes), 2)  # torchmetrics refuses a single class.
        return [(classes.get(prediction or "", known), classes[label]) for prediction, label in tally], known

    def _is_undefined(self, tally: Mapping[ClassOutcome, int]) -> bool:
        # torchmetrics gives a model that always predicts the commoner class a Matthews score well above 0.
        is_matthews = self.keys[0] == "matthews_corr_coef"
        return is_matthews and _has_constant_column(self._indices(tally)[0], tally.values())

    def summarize(self, tally: Mapping[ClassOutcome, int]) -> dict[str, float]:
        from megalith.eval._torchmetrics_calls import classification_score

        pairs, known = self._indices(tally)
        counts = list(tally.values())
        score = 0.0
        if not self._is_undefined(tally):
            score = classification_score(self.keys[0], pairs, counts, known, self._average)
        return {
            self.keys[0]: score,
            "total": sum(counts),
            "unknown_predictions": sum(self._unknown(tally).values()),
        }

    def example_scores(self, outcome: ClassOutcome) -> dict[str, float]:
        return {"correct": 1 - self.error(outcome)}

    def error(self, outcome: ClassOutcome) -> float:
        return float(outcome[0] != outcome[1])

    def settings(self) -> dict[str, str]:
        return {"average": self._average} if self._average else {}

    def warnings(self, tally: Mapping[ClassOutcome, int]) -> list[str]:
        found = [_undefined(self.keys[0])] if self._is_undefined(tally) else []
        if unknown := self._unknown(tally):
            texts = dict.fromkeys(prediction for prediction, _ in unknown if prediction)
            found.append(
                f"{sum(unknown.values()):,} of {sum(tally.values()):,} predictions are no known label "
                "and count as wrong" + (f": {quote_some(texts, 3)}." if texts else ".")
            )
        return found


def _numbers(tally: Mapping[NumberOutcome, int]) -> list[tuple[float, float]]:
    return [(prediction or 0.0, label) for prediction, label in tally]


def _unreadable(tally: Mapping[NumberOutcome, int]) -> int:
    return sum(count for (prediction, _), count in tally.items() if prediction is None)


class Correlation(Metric[NumberOutcome]):
    def __init__(self, name: str) -> None:
        require_torchmetrics(f"The metric {name}")
        self.keys = (name,)

    def outcome(self, prediction: str | None, references: Sequence[str]) -> NumberOutcome:
        text = _only(references)
        if (label := _number(text)) is None:
            raise EvalError(f"the label {quote(text)} is not a number; write it like 3 or 2.5")
        return None if prediction is None else _number(prediction), label

    def summarize(self, tally: Mapping[NumberOutcome, int]) -> dict[str, float]:
        from megalith.eval._torchmetrics_calls import correlation

        pairs, counts = _numbers(tally), list(tally.values())
        return {
            self.keys[0]: 0.0
            if _has_constant_column(pairs, counts)
            else correlation(self.keys[0], pairs, counts),
            "total": sum(counts),
            "unknown_predictions": _unreadable(tally),
        }

    def example_scores(self, outcome: NumberOutcome) -> dict[str, float]:
        return {"absolute_error": self.error(outcome)}

    def error(self, outcome: NumberOutcome) -> float:
        return abs((outcome[0] or 0.0) - outcome[1])

    def warnings(self, tally: Mapping[NumberOutcome, int]) -> list[str]:
        found = []
        if count := _unreadable(tally):
            found.append(f"{count:,} of {sum(tally.values()):,} predictions are no number and count as 0.")
        if _has_constant_column(_numbers(tally), tally.values()):
            found.append(_undefined(self.keys[0]))
        return found
