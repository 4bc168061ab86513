"""Decides which rows without a prediction and a label are examples.

Such a row is either a spreadsheet's padding, or an unanswerable question that was rightly left unanswered.
"""

from collections.abc import Iterator

from megalith.eval.errors import EvalError
from megalith.eval.files.rows import Content, Example, Row, RowReader

EMPTY_ROWS = ("skip", "score")


def without_padding(
    examples: Iterator[Example], references: RowReader, choice: str | None
) -> Iterator[Example]:
    """Streams the real examples. With no `choice` out of `EMPTY_ROWS`, it raises if a row could be either."""
    if choice == "skip":
        examples = (example for example in examples if example[0].content is Content.FULL)
    elif choice is None and (references.is_csv or references.format == "text"):
        examples = _unambiguous_examples(examples, references)
    row, has_labels = None, choice == "score"
    for example in examples:
        row = example[0]
        has_labels = has_labels or not _has_blank_label(row)
        yield example
    if row is None:
        raise EvalError(f"{references.name} has only empty rows; there is nothing to score")
    if not has_labels:
        raise EvalError(
            f"{references.name}: every label is empty. Give the answers with --references or --label-field, "
            "or give --empty-rows score if no question has one"
        )


def _unambiguous_examples(examples: Iterator[Example], references: RowReader) -> Iterator[Example]:
    """Streams the examples of a table or a text file, and raises for an empty row that the user must decide."""
    pending: list[Example] = []  # These are the empty rows since the last full one.
    doubtful = None  # This row was left out, which is safe only if no question in the file is unanswerable.
    has_unanswerable, full = False, Content.FULL
    for example in examples:
        if example[0].content is not full:
            pending.append(example)
            continue
        for row, predictions in pending:
            if row.content is Content.LEFTOVER:
                raise _ambiguous(row, references)
            if row.content is Content.PLACEHOLDER:
                has_unanswerable = True
                yield row, predictions
            else:
                doubtful = doubtful or row
        pending.clear()
        has_unanswerable = has_unanswerable or _has_blank_label(example[0])
        yield example

    for row, predictions in pending:  # Padding is most often at the end.
        if row.content is Content.PLACEHOLDER and any(text is not None for text in predictions):
            raise _ambiguous(row, references)
        if row.content is not Content.EMPTY:
            doubtful = doubtful or row
    if doubtful and has_unanswerable:
        raise _ambiguous(doubtful, references)


def _has_blank_label(row: Row) -> bool:
    """Returns whether the label is an empty text. An empty list is not blank: it says that there is no answer."""
    return bool(row.references) and not "".join(row.references).strip()


def _ambiguous(row: Row, references: RowReader) -> EvalError:
    """Returns the error for an empty row that may or may not be an example."""
    return EvalError(
        f"{references.where(row.place)}: the prediction and the label are both empty. Give --empty-rows skip "
        "if such rows are not examples, or --empty-rows score if they are questions with no answer"
    )
