"""Recognises predictions that are probabilities or logits, and finds the class that each column stands for."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from megalith.eval.errors import EvalError, quote_some
from megalith.eval.metrics.numbers import read_numbers

# The (negative, positive) pairs that mean the same to everyone.
_BINARY = (("0", "1"), ("-1", "1"), ("false", "true"), ("False", "True"), ("FALSE", "TRUE"))


def binary_classes(classes: Collection[str], is_declared: bool) -> Sequence[str] | None:
    """Returns the negative class and the positive one, if there are two and their order is known."""
    if is_declared:
        return list(classes) if len(classes) == 2 else None
    return next((pair for pair in _BINARY if set(classes) <= set(pair)), None)


def find_scores(
    texts: Counter[str], is_class: Callable[[str], bool], *, is_binary: bool, takes_integers: bool
) -> dict[str, tuple[float, ...]]:
    """Returns the numbers in each prediction that is a score, or an empty dict if the predictions are classes.

    The majority decides, so that a model's stray output cannot change how the rest is read.
    """
    numbers = {text: read_numbers(text) for text in texts}
    widths: Counter[int] = Counter()
    for text, count in texts.items():
        widths[len(numbers[text])] += count
    width, total = max(widths.items(), key=lambda entry: entry[::-1], default=(0, 0))
    if not width:
        return {}
    scores = {text: row for text, row in numbers.items() if len(row) == width}
    no_class = [text for text in scores if not is_class(text)]
    certain = [text for text in no_class if width > 1 or not scores[text][0].is_integer()]
    # A confident model's probabilities are mostly 0 and 1, which are classes too.
    if is_binary and width == 1 and any(0 < scores[text][0] < 1 for text in certain):
        return scores
    return (
        scores if 2 * sum(texts[text] for text in (no_class if takes_integers else certain)) > total else {}
    )


def column_classes(classes: Collection[str], is_declared: bool, width: int) -> Sequence[str]:
    """Returns the class of each of `width` scores. A single score is that of the second of two classes."""
    if width == 1:
        if pair := binary_classes(classes, is_declared):
            return pair
        if len(classes) <= 2:
            raise EvalError(
                f"the predictions are scores, but which of {quote_some(classes)} is the positive class is "
                "not known; set class_labels to the negative class and then the positive one"
            )
        raise EvalError(
            f"each prediction is one score, but there are {len(classes):,} classes; give the predicted class "
            "or a list with a score for each, or set the metric (--metric) to a correlation"
        )
    if is_declared:
        if len(classes) == width:
            return list(classes)
    elif set(classes) <= set(indices := [str(index) for index in range(width)]):
        return indices
    elif width == 2 and (pair := binary_classes(classes, is_declared)):
        return pair
    elif len(classes) == width and all(name.removeprefix("-").isdecimal() for name in classes):
        return sorted(classes, key=int)
    raise EvalError(
        f"each prediction has {width:,} scores, and the classes are {quote_some(classes)}; "
        "set class_labels to the class of each score, in their order"
    )
