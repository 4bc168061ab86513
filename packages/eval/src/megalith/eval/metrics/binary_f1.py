"""Precision, recall and F1 of one class, the positive one."""

from collections.abc import Mapping, Sequence

from megalith.eval.errors import EvalError, quote, quote_some
from megalith.eval.metrics.base import precision_recall_f1
from megalith.eval.metrics.class_scores import binary_classes
from megalith.eval.metrics.classification import Classification, ClassOutcome
from megalith.eval.metrics.numbers import read_number


class BinaryF1(Classification):
    """Scores the positive class against all others."""

    _advice_for_names = "if classes have names, name the positive one in positive_class"

    def __init__(
        self,
        name: str,
        positive_class: str | None,
        num_classes: int | None,
        class_labels: Sequence[str] | None,
        labels_are_strings: bool,
    ) -> None:
        is_name = positive_class is not None and not _is_integer(positive_class)
        super().__init__(name, None, num_classes, class_labels, labels_are_strings or is_name)
        self.keys = ("precision", "recall", name)
        self._given = None if positive_class is None else self._read_class(positive_class)
        if positive_class is not None and self._given is None:
            raise EvalError("positive_class is empty; give one of the labels, or leave it out")
        if self._declared is not None:
            self.check_labels({})

    def _positive(self, tally: Mapping[ClassOutcome, int]) -> str:
        """Returns the positive class: the one given, or else the second of two whose order is known."""
        if self._given is not None:
            return self._given
        # Only the labels count here, so that no prediction can make the positive class unknown.
        classes = self._declared or sorted({outcome.label for outcome in tally})
        if pair := binary_classes(classes, self._declared is not None):
            return pair[1]
        raise EvalError(
            f"which of {quote_some(classes)} is the positive class is not known; name it in positive_class"
            + (", or put it second in class_labels" if len(classes) <= 2 else "")
        )

    def check_labels(self, labels: Mapping[ClassOutcome, int]) -> None:
        """Raises if the positive class is unknown, or is none of the classes."""
        classes = self._classes(labels)
        if self._positive(labels) not in classes and self._given is not None:
            raise EvalError(
                f"positive_class is {quote(self._given)}, but the classes are {quote_some(classes)}; "
                "name one of them"
            )

    def _threshold(self, values: list[float], positives: int, positive: str) -> float:
        """Returns the threshold for single scores, and raises if they may be those of the other class."""
        if self._given not in (None, positive):
            raise EvalError(
                f"each prediction is one score, which could be that of {quote(positive)} or of "
                f"{quote(self._given)}; give classes, or put the class that is scored second in class_labels "
                "and leave positive_class out"
            )
        return super()._threshold(values, positives, positive)

    def summarize(self, tally: Mapping[ClassOutcome, int]) -> dict[str, float]:
        """Returns precision, recall and F1, and counts the examples and the unknown predictions."""
        positive = self._positive(tally)
        hits = sum(count for each, count in tally.items() if each.prediction == each.label == positive)
        predicted = sum(count for each, count in tally.items() if each.prediction == positive)
        wanted = sum(count for each, count in tally.items() if each.label == positive)
        return dict(zip(self.keys, precision_recall_f1(hits, predicted, wanted), strict=True)) | {
            "total": sum(tally.values()),
            "unknown_predictions": sum(self._unknown(tally).values()),
        }

    def settings(self, tally: Mapping[ClassOutcome, int]) -> dict[str, str]:
        """Returns the positive class."""
        return {"positive_class": self._positive(tally)}

    def warnings(self, tally: Mapping[ClassOutcome, int]) -> list[str]:
        """Returns the warnings of any classification, and one if no label is the positive class."""
        found, positive = super().warnings(tally), self._positive(tally)
        if all(outcome.label != positive for outcome in tally):
            found.append(
                f"no label is {quote(positive)}, the positive class, so F1 is 0 for any predictions."
            )
        return found


def _is_integer(text: str) -> bool:
    return (value := read_number(text)) is not None and value.is_integer()
