"""Reads a file's classes as training and `megalith test` do: by their stored names, and one for each row or word."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from megalith.eval._common.cells import parse_cell
from megalith.eval._entities import split_tags
from megalith.eval._errors import EvalError, quote
from megalith.eval._labels import NO_LABELS, is_no_label, joined_labels
from megalith.eval._numbers import read_number
from megalith.eval._source import Example, ListText, Source

logger = logging.getLogger(__name__)


def class_examples(examples: list[Example], source: Source, declared: Collection[str]) -> list[Example]:
    """Returns the examples to score. `declared` are the classes that the user has listed, if any."""
    if _are_tagged_words(examples):
        return _with_names(list(_words(examples, source)), source, declared)
    examples = [(row._replace(references=_unpacked(row.references)), own) for row, own in examples]
    examples = _with_names(examples, source, declared)
    counts = Counter(label.strip() for row, _ in examples for label in row.references)
    if not declared and (label := joined_labels(counts)) is not None:
        raise EvalError(
            f"{source.name}: the label {quote(label)} seems to be several labels; give each row one or, if it is one "
            "class, list all classes in --class-labels"
        )
    predicted = {text.strip() for _, own in examples for text in own if text}
    spellings = dict[str, str]()
    for label in () if declared else counts:
        twin = spellings.setdefault(label.casefold().rstrip("."), label)
        if twin != label and read_number(label) is None and not {twin, label} <= predicted:
            raise EvalError(
                f"{source.name}: the label {quote(label)} is also spelt {quote(twin)}; list all classes in "
                "--class-labels: with one of the two they count as one, and with both as two"
            )
    for mark in (mark for mark in NO_LABELS if mark in counts and mark not in declared):
        verdict = mark not in predicted and is_no_label(mark, counts, len(declared or source.class_names))
        if verdict is None:
            raise EvalError(
                f"{source.name}: {counts[mark]:,} rows have the label {mark}, which may be a class or say that a row "
                f"has none; list the classes in --class-labels, without {mark} to leave those rows out"
            )
        if verdict:
            logger.warning(
                "%s: %s rows with the label %s have none, and are left out.", source.name, counts[mark], mark
            )
            examples = [one for one in examples if [label.strip() for label in one[0].references] != [mark]]
    if not examples:
        raise EvalError(f"{source.name}: every label says that its row has none; give a file with labels")
    return examples


def _unpacked(references: Sequence[str]) -> Sequence[str]:
    value = parse_cell(references[0]) if len(references) == 1 else None
    return [str(item) for item in value] if isinstance(value, list) else references


def _with_names(examples: list[Example], source: Source, declared: Collection[str]) -> list[Example]:
    """Puts the file's own names in place of class numbers, unless the predictions call the classes otherwise."""
    names = source.class_names
    used = {
        text.strip().casefold()
        for text in (*declared, *(text for _, own in examples for text in own))
        if text
    }
    stored = {name.casefold() for name in names.values()}
    if not (used <= stored or any(not name.isdecimal() for name in used & stored)):
        return examples
    return [(row._replace(references=source.named(row.references)), own) for row, own in examples]


def _are_tagged_words(examples: Sequence[Example]) -> bool:
    """Tells a list of tags for each row from a list of scores for each class."""
    lists = [text.items for _, own in examples for text in own if isinstance(text, ListText)]
    if not lists or any(text and not isinstance(text, ListText) for _, own in examples for text in own):
        return False
    has_names = any(item != "nan" and read_number(item) is None for items in lists for item in items)
    return has_names or any(len(row.references) > 1 for row, _ in examples)


def _words(examples: Sequence[Example], source: Source) -> Iterator[Example]:
    for row, own in examples:
        tags = split_tags(row.references[0]) if len(row.references) == 1 else row.references
        columns = [text.items if isinstance(text, ListText) else [None] * len(tags) for text in own]
        if odd := [len(column) for column in columns if len(column) != len(tags)]:
            raise EvalError(
                f"{source.where(row.place)}: the prediction has {odd[0]:,} tags but the label has {len(tags):,}; "
                "give both one tag for each word"
            )
        for tag, *predictions in zip(tags, *columns, strict=True):
            yield row._replace(references=(tag,)), tuple(predictions)
