"""Reads a question's answers in the forms that tables give them, and finds them in their context."""

import itertools
import re
from typing import Any, NamedTuple

from megalith.indexed_data import read_cell
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.cells import label_name


# Checkpoints store a digest of this class's repr, so its name and its fields must not change.
class Answer(NamedTuple):
    """One correct answer to a question."""

    text: str
    start: int | None = None
    """The character of the context at which it starts, if the file says."""


def answers_in(cell: Any, start_cell: Any, context: str, place: str) -> tuple[Answer, ...]:
    """Returns the answers in a cell: a text, a list of texts or of objects, or an object of lists as in `datasets`.

    `start_cell` is the row's own answer_start, if it has one. `place` is the file and the row, for error messages.
    """
    # A text such as "[1]" is the answer itself, and no list, if the context has it.
    is_quotation = isinstance(cell, str) and cell != "[]" and cell in context
    texts = cell if is_quotation else read_cell(cell, place)
    starts = read_cell(start_cell, place)
    if isinstance(texts, dict) and "text" in texts:
        texts, starts = texts["text"], texts.get("answer_start")
    answers = []
    for text, start in zip(
        _as_list(texts), itertools.chain(_as_list(starts), itertools.repeat(None)), strict=False
    ):
        if isinstance(text, dict) and "text" in text:
            text, start = text["text"], text.get("answer_start")
        if not isinstance(text, str | int | float | None):
            raise TrainError(
                f"{place}: the answer {str(text)[:60]} cannot be read. Give a text, or "
                '{"text": ..., "answer_start": ...}.'
            )
        if text is not None and str(text).strip():
            digits = label_name(start)
            answers.append(Answer(str(text), int(digits) if digits.isdecimal() else None))
    return tuple(answers)


def is_at_its_start(answer: Answer, context: str) -> bool:
    """Returns whether the file gives the answer a start, and the context has the answer there."""
    return answer.start is not None and context.startswith(answer.text, answer.start)


def locate(answer: Answer, context: str) -> range | None:
    """Returns the answer's characters in the context, without the white space around it, or None if it is not there.

    Of several occurrences it takes the nearest to the answer's start or, with no start, the first that is whole words.
    Those in another case count only if there is no exact one.
    """
    text, start = answer.text.strip(), answer.start
    if start is not None and is_at_its_start(answer, context):
        start += answer.text.index(text)
        return range(start, start + len(text))
    occurrences = _exact_occurrences(text, context) or [
        range(*match.span()) for match in re.finditer(re.escape(text), context, re.IGNORECASE)
    ]
    if not occurrences:
        return None
    if start is not None:
        return min(occurrences, key=lambda span: abs(span.start - start))
    return next((span for span in occurrences if _is_whole_words(span, context)), occurrences[0])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _exact_occurrences(text: str, context: str) -> list[range]:
    occurrences, start = [], context.find(text)
    while start >= 0:
        occurrences.append(range(start, start + len(text)))
        start = context.find(text, start + 1)
    return occurrences


def _is_whole_words(span: range, context: str) -> bool:
    before, after = context[span.start - 1 : span.start], context[span.stop : span.stop + 1]
    return not (before.isalnum() or after.isalnum())
