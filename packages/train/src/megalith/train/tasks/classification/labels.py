"""Decides from the training labels alone whether they are numbers or classes, and refuses those that are doubtful.

Each function takes the labels as they were seen, for the rows to name in messages, and their `counts` by name.
"""

import re
from collections.abc import Mapping, Sequence

from megalith.eval import NO_LABELS, is_no_label, joined_labels
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.label_index import refuse_similar_labels
from megalith.train.tasks.labelled.summary import SeenLabel
from megalith.train.tasks.shared.cells import number_in

# With more classes than this, and than half the rows, the column is unlikely to hold labels.
_MANY_CLASSES = 100
# With fewer different numbers than this, a lone -1 among them is no sign of anything.
_FEWEST_NUMBERS = 5


def refuse_joined_labels(seen: Sequence[SeenLabel], counts: Mapping[str, int]) -> None:
    """Raises if a label such as `joy|fear` seems to be several."""
    label = joined_labels(counts)
    if label is None:
        return
    if number_in(label) is None:
        otherwise = "one class, list all classes in `data.labels`"
    else:
        otherwise = "a number with a decimal comma, add `data.regression`=true"
    raise _first_row(seen, label).error(
        f"the label {label[:60]!r} seems to be several labels. For multi-label classification, set "
        f"`data.label_separator` to what stands between them; or, if this is {otherwise}."
    )


def is_regression(seen: Sequence[SeenLabel], counts: Mapping[str, int]) -> bool:
    """Returns whether most labels are numbers, and some have a fraction. Raises if -1 may mark a missing one."""
    numbers = [number for name in counts if (number := number_in(name)) is not None]
    # A stray word among numbers is a mistake in its row, and no reason to make each number a class.
    if 2 * len(numbers) <= len(counts) or not any(number % 1 for number in numbers):
        return False
    # GLUE marks a missing similarity with -1, where all others are 0 or more.
    if [number for number in numbers if number < 0] == [-1] and len(numbers) >= _FEWEST_NUMBERS:
        row = next(label.first for label in seen if number_in(label.name) == -1)
        raise row.error(
            "the label is -1 and no other is below 0, so it may say that the row has none. Remove such rows, or "
            "add `data.regression`=true if it is a number like the others."
        )
    return True


def find_classes(seen: Sequence[SeenLabel], counts: Mapping[str, int], files: str) -> list[str]:
    """Returns the classes, sorted, without labels that mark a row as unlabelled. `files` is for error messages."""
    classes, rows = _without_unlabelled_marks(seen, counts), sum(counts.values())
    if len(classes) > max(_MANY_CLASSES, rows / 2):
        raise TrainError(
            f"{files}: {rows:,} rows have {len(classes):,} different labels, such as "
            f"{classes[0][:60]!r}. Name another column in `data.columns.label`, set `data.regression`=true, "
            "or list the classes in `data.labels`."
        )
    return sorted_classes(seen, classes, files)


def sorted_classes(seen: Sequence[SeenLabel], classes: Sequence[str], files: str) -> list[str]:
    """Returns the classes in order. Raises if they are too few, or if two may be one in different spellings."""
    if len(classes) < 2:
        raise TrainError(
            f"{files}: every label is {classes[0][:60] if classes else []!r}. Give examples of two classes or more, "
            "or name another column in `data.columns.label`."
        )
    refuse_similar_labels((label.first._replace(label=label.name) for label in seen), "label")
    are_integers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in classes)
    return sorted(classes, key=int) if are_integers else sorted(classes)


def _without_unlabelled_marks(seen: Sequence[SeenLabel], counts: Mapping[str, int]) -> list[str]:
    """Returns the classes without the marks that mean "no label", and raises where a mark could be either."""
    classes = list(counts)
    for mark in (mark for mark in NO_LABELS if mark in counts):
        is_unlabelled = is_no_label(mark, counts)
        if is_unlabelled is None:
            others = sorted(set(classes) - {mark})
            shown = ",".join([*others[:5], "..."] if len(others) > 5 else others)
            raise _first_row(seen, mark).error(
                f"{counts[mark]:,} of the {sum(counts.values()):,} rows have the label {mark}, which may be a class or "
                f"say that a row has none. Add `data.labels`=[{shown}] to leave those rows out, or list {mark} there "
                "too."
            )
        if is_unlabelled:
            classes.remove(mark)
    return classes


def _first_row(seen: Sequence[SeenLabel], name: str) -> Example:
    return next(label.first for label in seen if label.name == name)
