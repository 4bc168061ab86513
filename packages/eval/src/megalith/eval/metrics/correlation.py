"""Metrics that read each text as one number."""

import math
import sys
from collections.abc import Mapping, Sequence

from megalith.eval.errors import EvalError, quote
from megalith.eval.metrics.base import Judge, Metric, check_labels_vary, only_label, undefined_warning
from megalith.eval.metrics.numbers import check_plain_numbers, read_number

# (prediction, label). A prediction that is missing or unreadable is None.
NumberOutcome = tuple[float | None, float]


def _unreadable(tally: Mapping[NumberOutcome, int]) -> int:
    """Returns the number of predictions that are missing or are no number."""
    return sum(count for (prediction, _), count in tally.items() if prediction is None)


class Correlation(Metric[NumberOutcome]):
    """Computes Pearson's or Spearman's correlation, as `name` says."""

    reads_text = False

    def __init__(self, name: str) -> None:
        self.keys = (name,)

    def outcome(self, prediction: str | None, references: Sequence[str]) -> NumberOutcome:
        """Returns the prediction and the label as numbers, and raises if the label is not a number."""
        text = only_label(references)
        if (label := read_number(text)) is None:
            raise EvalError(f"the label {quote(text)} is not a number; write it like 3 or 2.5")
        return None if prediction is None else read_number(prediction), label

    def check_labels(self, labels: Mapping[NumberOutcome, int]) -> None:
        """Raises if all labels are equal."""
        check_labels_vary(self.keys[0], [label for _, label in labels])

    def judge(
        self, predictions: Sequence[str | None], labels: Mapping[NumberOutcome, int]
    ) -> Judge[NumberOutcome]:
        """Returns `outcome`, after checking that the predictions are plain numbers."""
        texts = [text for text in predictions if text]
        check_plain_numbers(texts)
        if texts and all(read_number(text) is None for text in texts):
            raise EvalError(
                f"no prediction is a number (the first is {quote(texts[0])}); write them like 2.5"
            )
        return self.outcome

    def summarize(self, tally: Mapping[NumberOutcome, int]) -> dict[str, float]:
        """Returns the correlation, and counts the examples and the unreadable predictions."""
        from megalith.eval.metrics.formulas import correlation

        return {
            self.keys[0]: correlation(self.keys[0], list(tally), list(tally.values())),
            "total": sum(tally.values()),
            "unknown_predictions": _unreadable(tally),
        }

    def example_scores(self, outcome: NumberOutcome) -> dict[str, float]:
        """Returns the absolute error, unless the prediction is unreadable."""
        return {} if outcome[0] is None else {"absolute_error": self.error(outcome)}

    def error(self, outcome: NumberOutcome) -> float:
        """Returns the absolute error, which is infinite for an unreadable prediction."""
        prediction, label = outcome
        return math.inf if prediction is None else min(abs(prediction - label), sys.float_info.max)

    def warnings(self, tally: Mapping[NumberOutcome, int]) -> list[str]:
        """Returns warnings of unreadable predictions, and of a correlation that is undefined."""
        found = []
        if count := _unreadable(tally):
            found.append(f"{count:,} of {sum(tally.values()):,} predictions are no number and earn nothing.")
        if any(len(set(column) - {None}) < 2 for column in zip(*tally, strict=True)):
            found.append(undefined_warning(self.keys[0]))
        return found
