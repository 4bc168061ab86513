"""Reads a question's answers in the forms that tables give them, and finds them in their context."""

import re
from typing import Any, NamedTuple

from megalith.indexed_data import read_cell
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.shared.cells import label_name


class Answer(NamedTuple):
    text: str
    start: int | None = None
    """In characters, if the file says."""


def answers_in(cell: Any, start: Any, example: Example) -> tuple[Answer, ...]:
    """A text, a list of texts or of objects, or an object of lists. `start` is the row's own answer_start."""
    is_quotation = isinstance(cell, str) and cell != "[]" and cell in example.texts[1]  # Such as "[1]".
    cell, start = cell if is_quotation else read_cell(cell, example.place), read_cell(start, example.place)
    if isinstance(cell, dict) and "text" in cell:
        cell, start = cell["text"], cell.get("answer_start")
    texts, starts = (one if isinstance(one, list) else [one] for one in (cell, start))
    found = []
    for text, place in zip(texts, [*starts, *[None] * len(texts)], strict=False):
        if isinstance(text, dict) and "text" in text:
            text, place = text["text"], text.get("answer_start")
        if not isinstance(text, str | int | float | None):
            raise example.refusal(
                f'the answer {str(text)[:60]} cannot be read. Give a text, or {{"text": ..., "answer_start": ...}}.'
            )
        number = label_name(place)
        if text is not None and str(text).strip():
            found.append(Answer(str(text), int(number) if number.isdecimal() else None))
    return tuple(found)


def place_of(answer: Answer, context: str) -> range | None:
    """Its characters: those nearest to where the file says, or else the first that are whole words."""
    text = answer.text.strip()
    start = answer.start
    if start is not None and context.startswith(answer.text, start):
        start += answer.text.index(text)
        return range(start, start + len(text))
    for flags in (0, re.IGNORECASE):
        places = [range(*one.span()) for one in re.finditer(re.escape(text), context, flags)] if flags else []
        at = -1 if flags else context.find(text)
        while at >= 0:
            places.append(range(at, at + len(text)))
            at = context.find(text, at + 1)
        if places and start is not None:
            return min(places, key=lambda place: abs(place.start - start))
        if places:
            return next((place for place in places if _is_whole(place, context)), places[0])
    return None


def _is_whole(place: range, context: str) -> bool:
    return not (
        context[place.start - 1 : place.start].isalnum() or context[place.stop : place.stop + 1].isalnum()
    )
