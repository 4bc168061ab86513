"""Prepares examples for a classification metric, reading their labels as training and `megalith test` do."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence, Set

from megalith.eval._common.cells import parse_cell
from megalith.eval.errors import EvalError, quote
from megalith.eval.files.rows import Example, RowReader
from megalith.eval.metrics.base import ListText
from megalith.eval.metrics.entities import split_tags
from megalith.eval.metrics.labels import NO_LABELS, is_no_label, joined_labels
from megalith.eval.metrics.numbers import read_number

logger = logging.getLogger(__name__)


def class_examples(examples: list[Example], reader: RowReader, declared: Collection[str]) -> list[Example]:
    """Returns the examples to score. `declared` are the classes that the user has listed, if any."""
    if _are_tagged_words(examples):
        return _with_names(list(_words(examples, reader)), reader, declared)
    examples = [
        (row._replace(references=_unpacked(row.references)), predictions) for row, predictions in examples
    ]
    examples = _with_names(examples, reader, declared)
    counts = Counter(label.strip() for row, _ in examples for label in row.references)
    predicted = {text.strip() for _, predictions in examples for text in predictions if text}
    if not declared:
        _check_class_names(counts, predicted, reader)
    for mark in NO_LABELS:
        if mark in counts and mark not in declared and mark not in predicted:
            examples = _without_unlabelled(
                examples, mark, counts, len(declared or reader.class_names), reader
            )
    if not examples:
        raise EvalError(f"{reader.name}: every label says that its row has none; give a file with labels")
    return examples


def _check_class_names(labels: Collection[str], predicted: Set[str], reader: RowReader) -> None:
    """Raises if a label seems to be several, or if two labels may be one class in different spellings."""
    if (label := joined_labels(labels)) is not None:
        raise EvalError(
            f"{reader.name}: the label {quote(label)} seems to be several labels; give --label-separator or, if it "
            "is one class, list all classes in --class-labels"
        )
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(label.casefold().rstrip("."), label)
        if other != label and read_number(label) is None and not {other, label} <= predicted:
            raise EvalError(
                f"{reader.name}: the label {quote(label)} is also spelt {quote(other)}; list all classes in "
                "--class-labels: with one of the two they count as one, and with both as two"
            )


def _without_unlabelled(
    examples: list[Example], mark: str, counts: Mapping[str, int], num_classes: int, reader: RowReader
) -> list[Example]:
    """Leaves out the examples whose label is `mark`, such as -1, if it says that they have no label."""
    has_no_label = is_no_label(mark, counts, num_classes)
    if has_no_label is None:
        raise EvalError(
            f"{reader.name}: {counts[mark]:,} rows have the label {mark}, which may be a class or say that a row "
            f"has none; list the classes in --class-labels, without {mark} to leave those rows out"
        )
    if not has_no_label:
        return examples
    logger.warning(
        "%s: %s rows with the label %s have none, and are left out.", reader.name, counts[mark], mark
    )
    return [one for one in examples if [label.strip() for label in one[0].references] != [mark]]


def _unpacked(references: Sequence[str]) -> Sequence[str]:
    """Returns the items of a label that spells a list, such as "[3]", and any other label as it is."""
    value = parse_cell(references[0]) if len(references) == 1 else None
    return [str(item) for item in value] if isinstance(value, list) else references


def _with_names(examples: list[Example], reader: RowReader, declared: Collection[str]) -> list[Example]:
    """Puts the file's own names in place of class numbers, unless the predictions call the classes otherwise."""
    names = reader.class_names
    used = {
        text.strip().casefold()
        for text in (*declared, *(text for _, predictions in examples for text in predictions))
        if text
    }
    stored = {name.casefold() for name in names.values()}
    if not (used <= stored or any(not name.isdecimal() for name in used & stored)):
        return examples
    return [
        (row._replace(references=reader.with_class_names(row.references)), predictions)
        for row, predictions in examples
    ]


def _are_tagged_words(examples: Sequence[Example]) -> bool:
    """Returns whether the predictions are lists with a tag for each word, and not a score for each class."""
    lists = [text.items for _, predictions in examples for text in predictions if isinstance(text, ListText)]
    if not lists or any(
        text and not isinstance(text, ListText) for _, predictions in examples for text in predictions
    ):
        return False
    has_names = any(item != "nan" and read_number(item) is None for items in lists for item in items)
    return has_names or any(len(row.references) > 1 for row, _ in examples)


def _words(examples: Sequence[Example], reader: RowReader) -> Iterator[Example]:
    """Yields an example for each word of each tagged sentence."""
    for row, predictions in examples:
        tags = split_tags(row.references[0]) if len(row.references) == 1 else row.references
        columns = [text.items if isinstance(text, ListText) else [None] * len(tags) for text in predictions]
        if wrong_lengths := [len(column) for column in columns if len(column) != len(tags)]:
            raise EvalError(
                f"{reader.where(row.place)}: the prediction has {wrong_lengths[0]:,} tags but the label has "
                f"{len(tags):,}; give both one tag for each word or, if they are sets of labels, use --metric micro_f1"
            )
        for tag, *predicted_tags in zip(tags, *columns, strict=True):
            yield row._replace(references=(tag,)), tuple(predicted_tags)
