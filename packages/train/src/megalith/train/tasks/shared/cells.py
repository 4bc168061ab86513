"""Reads a table's cell as a text, a label or a number."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from megalith.train.errors import Problem, TrainError

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0*")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LARGEST_NUMBER = 1e30


def text_of(value: Any, place: str, role: str) -> str:
    """Returns the cell's text. A number becomes its digits, and a missing value is empty. Raises for a list."""
    if not isinstance(value, str | int | float | None):
        raise TrainError(
            Problem(f"{place}: the {role} is {str(value)[:40]}, which is no text. Give one text.")
        )
    return "" if value is None else str(value)


def label_name(value: Any) -> str:
    """Returns a label in one spelling for all file formats. A missing value or NaN is empty.

    1.0 becomes 1, since pandas writes integers that way in a column with a missing value.
    """
    text = "" if value is None or value != value else str(value).strip()
    whole = "." in text and _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else unicodedata.normalize("NFC", text)


def number_in(label: str) -> float | None:
    """Returns the number that a label spells, with a decimal point or a decimal comma, or else None."""
    if not _NUMBER.fullmatch(label):
        return None
    number = float(label.replace(",", "."))
    return number if abs(number) < _LARGEST_NUMBER else None


def is_false(value: Any) -> bool:
    """Returns whether a cell says no, as JSON or a CSV file spells it."""
    return label_name(value).casefold() in ("0", "false", "no")


def contains(text: str, part: str) -> bool:
    """Returns whether the text has that part, and not only as a piece of a longer word."""
    start = text.find(part)
    while start >= 0:
        if not (_is_inside_word(text, start) or _is_inside_word(text, start + len(part))):
            return True
        start = text.find(part, start + 1)
    return False


def texts_in(value: Any) -> Iterator[str]:
    """Yields each text and number in nested lists and objects, without the white space around it."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif value is not None and (text := str(value).strip()):
        yield text


def _is_inside_word(text: str, boundary: int) -> bool:
    """Returns whether there is an ASCII letter or digit on both sides of this position."""
    neighbours = text[max(0, boundary - 1) : boundary + 1]
    return len(neighbours) == 2 and neighbours.isascii() and neighbours.isalnum()
