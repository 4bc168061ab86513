"""Reads a text as one number, or as a list of them."""

import math
import re
import unicodedata
from collections.abc import Iterable

from megalith.eval.errors import EvalError, quote

# In 1,234 the comma could as well separate thousands.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+([eE][-+]?\d+)?")
_FORMATTED = re.compile(r"[-+]?(\d{1,3}([.,]\d{3})+([.,]\d+)?(?<!\.\d{3})|\d+([.,]\d+)?%)")


def without_spaces(text: str) -> str:
    """Returns the text without white space, which decoders put inside labels, as in "not _ entailment"."""
    return "".join(text.split())


def read_number(text: str) -> float | None:
    """Returns the finite number that a text spells, or None. It may have a decimal comma."""
    text = without_spaces(unicodedata.normalize("NFKC", text)).replace("\N{MINUS SIGN}", "-")
    if "," in text and _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def read_numbers(text: str) -> tuple[float, ...]:
    """Returns one number, or those of a list such as [0.1, 0.9] or 0.1 0.9. Any other text gives none."""
    inner = text.strip().strip("[]()")
    if inner == text.strip():
        if (number := read_number(text)) is not None:
            return (number,)
        if "." not in text:
            return ()
    parts = inner.replace(",", " ").split()
    numbers = tuple(number for number in map(read_number, parts) if number is not None)
    return numbers if len(numbers) == len(parts) else ()


def check_plain_numbers(predictions: Iterable[str]) -> None:
    """Raises for a number that a spreadsheet has formatted, such as 90%, which would count as unreadable."""
    for text in predictions:
        if _FORMATTED.fullmatch(without_spaces(text)) and read_number(text) is None:
            raise EvalError(f"the prediction {quote(text)} is no plain number; write it like 1234 or 0.25")
