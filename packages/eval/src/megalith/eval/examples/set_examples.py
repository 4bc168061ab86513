"""Prepares examples that have sets of labels, reading them as training and `megalith test` do."""

from collections.abc import Sequence

from megalith.eval._common.cells import parse_cell
from megalith.eval.errors import EvalError, quote
from megalith.eval.files.rows import Example, RowReader
from megalith.eval.metrics.base import ListText
from megalith.eval.metrics.entities import split_tags
from megalith.eval.metrics.labels import are_indicators, indicator, joined_labels, split_labels
from megalith.eval.metrics.numbers import read_number


def are_label_sets(examples: Sequence[Example]) -> bool:
    """Returns whether the predictions are surely sets of labels, and neither tags for words nor scores for classes.

    Scores are equally many in every row, and tags are as many as their references. Both may repeat, unlike labels.
    """
    lists: list[Sequence[str]] = []
    is_uneven = False
    for row, predictions in examples:
        tags = split_tags(row.references[0]) if len(row.references) == 1 else row.references
        for text in filter(None, predictions):
            if not isinstance(text, ListText) or len(set(text.items)) < len(text.items):
                return False
            lists.append(text.items)
            is_uneven = is_uneven or len(text.items) != len(tags)
    has_fractions = any((read_number(item) or 0) % 1 for item in {item for items in lists for item in items})
    has_names = any(read_number(item) is None for items in lists[:1] for item in items)
    lengths = set(map(len, lists))
    return (
        is_uneven
        and not has_fractions
        and (len(lengths) > 1 or lengths <= {0, 1} or (has_names and len(lists) > 1))
    )


def set_examples(
    examples: Sequence[Example], reader: RowReader, declared: Sequence[str], separator: str | None
) -> list[Example]:
    """Returns the examples with a list of labels as the references, and a `ListText` as each prediction."""
    wanted = _as_lists([row.references for row, _ in examples], separator, declared, reader)
    systems = []
    for texts in zip(*(predictions for _, predictions in examples), strict=True):
        cells = [text.items if isinstance(text, ListText) else [text] for text in texts if text is not None]
        lists = iter(_as_lists(cells, separator, declared, reader))
        systems.append([None if text is None else ListText.of(next(lists)) for text in texts])
    # The file's names for its class numbers are used only if the predictions have names too.
    predicted = {label for texts in systems for text in texts if text for label in text.items}
    if not all(map(str.isdecimal, predicted)):
        wanted = [list(reader.with_class_names(labels)) for labels in wanted]
    return [
        (row._replace(references=labels), tuple(predictions))
        for (row, _), labels, *predictions in zip(examples, wanted, *systems, strict=True)
    ]


def _as_lists(
    cells: Sequence[Sequence[str]], separator: str | None, declared: Sequence[str], reader: RowReader
) -> list[list[str]]:
    """Returns the labels in each cell of a column. A cell that is one text may spell a list, or join its labels."""
    lists, texts = [], set()
    for cell in cells:
        value = parse_cell(cell[0]) if len(cell) == 1 else list(cell)
        if isinstance(value, list):
            lists.append(list(map(str, value)))
        else:
            lists.append(split_labels(cell[0], separator) if separator else [cell[0]])
            texts.add(cell[0].strip())
    if not (separator or declared) and (label := joined_labels(texts - {""})) is not None:
        raise EvalError(
            f"{reader.name}: {quote(label)} seems to be several labels; give --label-separator or, if it is one "
            "class, list all classes in --class-labels"
        )
    if are_indicators(lists):
        return [[str(number) for number, item in enumerate(row) if indicator(item)] for row in lists]
    return lists
