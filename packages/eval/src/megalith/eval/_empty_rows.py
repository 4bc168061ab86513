"""Decides which rows with neither a prediction nor a label are examples: unanswerable, and rightly unanswered."""

from collections.abc import Iterator

from megalith.eval._content import Content
from megalith.eval._errors import EvalError
from megalith.eval._fields import Place
from megalith.eval._source import Example, Row, Source

EMPTY_ROWS = ("skip", "score")

# So many rows with nothing but an id may end a table without looking filled down.
_UNREMARKABLE = {Content.NUMERIC_ID: 1, Content.SERIAL_ID: 3}


def real_examples(examples: Iterator[Example], references: Source, choice: str | None) -> Iterator[Example]:
    """Streams the examples, and raises at the end if some could as well have been padding."""
    if choice == "skip":
        examples = (example for example in examples if example[0].content is Content.FULL)
    elif choice is None and (references.is_table or references.kind == "text"):
        examples = _without_padding(examples, references)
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


def _has_blank_label(row: Row) -> bool:
    """An empty list is not blank: someone wrote it to say that there is no answer."""
    return bool(row.references) and not "".join(row.references).strip()


def _without_padding(examples: Iterator[Example], references: Source) -> Iterator[Example]:
    run: list[Example] = []
    first: dict[Content, Place] = {}
    longest, has_unanswerable = 0, False
    for example in examples:
        if example[0].content is not Content.FULL:
            run.append(example)
            continue
        if run:
            for row, _ in run:
                first.setdefault(row.content, row.place)
            kept = [empty for empty in run if empty[0].content > Content.NOTHING]
            longest, run = max(longest, len(kept)), []
            yield from kept
        has_unanswerable = has_unanswerable or _has_blank_label(example[0])
        yield example

    # Between examples, bare rows were left out and numbered ones kept. The other labels may belie either.
    doubtful = first.get(Content.NOTHING if has_unanswerable else Content.LEFTOVER)
    least = Content.LEFTOVER if has_unanswerable else Content.LINE
    last = [(row, given) for row, given in run if row.content >= least and given.count(None) < len(given)]
    # Padding comes at the end, and is longer than any run of unanswered questions before it.
    if last and len(last) > max(longest, has_unanswerable, _UNREMARKABLE.get(last[0][0].content, 0)):
        doubtful = last[0][0].place
    if doubtful is not None:
        raise EvalError(
            f"{references.where(doubtful)}: the prediction and the label are both empty. Give --empty-rows skip "
            "if such rows are not examples, or --empty-rows score if they are questions with no answer"
        )
    yield from last
