"""Reads a table's cell as a text or as a label."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from megalith.train.errors import Problem, TrainError

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0*")


def text_of(value: Any, place: str, role: str) -> str:
    """Returns the cell's text. A number is spelt out, and a missing value is empty."""
    if not isinstance(value, str | int | float | None):
        raise TrainError(
            Problem(f"{place}: the {role} is {str(value)[:40]}, which is no text. Give one text.")
        )
    return "" if value is None else str(value)


def label_name(value: Any) -> str:
    """Returns a label in one spelling for all formats. In a column with a gap, pandas writes 1 as 1.0."""
    text = "" if value is None or value != value else str(value).strip()
    whole = "." in text and _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else unicodedata.normalize("NFC", text)


def is_false(value: Any) -> bool:
    """Returns whether a cell says no, as JSON or a CSV file spells it."""
    return label_name(value).casefold() in ("0", "false", "no")


def contains(text: str, part: str) -> bool:
    """Returns whether the text has that part, and not only as a piece of a longer word."""
    place = text.find(part)
    while place >= 0:
        edges = text[max(0, place - 1) : place + 1], text[place + len(part) - 1 : place + len(part) + 1]
        if not any(len(edge) == 2 and edge.isascii() and edge.isalnum() for edge in edges):
            return True
        place = text.find(part, place + 1)
    return False


def texts_in(value: Any) -> Iterator[str]:
    """Yields each text and number in nested lists and objects, without the white space around it."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif value is not None and (text := str(value).strip()):
        yield text
