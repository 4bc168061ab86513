"""Reads the value of one cell: a list or an object that is written out as text, or a text with broken emoji."""

import ast
import json
import re
import warnings
from typing import Any

from .errors import FormatError

_DEEPEST = 64
_SURROGATE = re.compile("[\ud800-\udfff]")
_OPENING = re.compile(r"\s*(array\(\s*)?[\[{]")
_TOKEN = re.compile(
    r"""
    (?P<noise> ,\s*(dtype=[^,()]+|shape=\([\d, ]*\)) | \s+ )
    | (?P<call> (array|np\.\w+)\( )
    | (?P<value> "([^"\\]|\\.)*+" | '([^'\\]|\\.)*+' | [\w.+-]+ )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)


def parse_cell(cell: Any) -> Any:
    """Returns the list or the dict that a text spells, as JSON, Python, pandas or NumPy print them.

    Any other cell comes back as it is. The message of a FormatError lacks the place, which the caller adds.
    """
    if not isinstance(cell, str) or not _OPENING.match(cell):
        return cell
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        tokens = _python_tokens(cell)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python would print a warning for an odd escape.
            value = ast.literal_eval("".join(tokens))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return cell
    if "..." in tokens:
        if len(tokens) < len("[x,...]"):  # A bare "[...]" marks a gap in a quotation.
            return cell
        raise FormatError(
            "NumPy shortened a list with '...', so some of it is lost; turn each array into a list before saving, "
            "or save the table as JSON Lines or Parquet"
        )
    return value if isinstance(value, list | dict) else cell


def without_surrogates(value: Any, where: str, depth: int = 0) -> Any:
    """Returns the value with U+FFFD for each half of an emoji, which JSON can spell but no tokenizer takes.

    Raises if lists and objects are nested too deeply. `where` names the row in that error.
    """
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()  # This is many times faster than a search.
            except UnicodeEncodeError:
                return _SURROGATE.sub("\ufffd", value)
    elif depth > _DEEPEST:
        raise FormatError(
            f"{where}: lists and objects are nested over {_DEEPEST} deep. Repair or remove the row."
        )
    elif isinstance(value, list):
        return [without_surrogates(item, where, depth + 1) for item in value]
    elif isinstance(value, dict):
        return {
            without_surrogates(key, where): without_surrogates(item, where, depth + 1)
            for key, item in value.items()
        }
    return value


def _python_tokens(cell: str) -> list[str]:
    """Returns the tokens of a Python literal for a cell that Python or NumPy printed.

    It drops NumPy's calls and adds the commas that NumPy leaves out, since Python would join 'a' 'b' into one text.
    """
    tokens: list[str] = []
    are_calls: list[bool] = []  # One for each open parenthesis. Those of a tuple become brackets.
    follows_value = False
    for found in _TOKEN.finditer(cell):
        token = {"(": "[", ")": "]", "nan": "None"}.get(found[0], found[0])
        if found["call"] or found[0] == "(":
            are_calls.append(bool(found["call"]))
        if found["noise"] or found["call"] or (found[0] == ")" and are_calls and are_calls.pop()):
            continue
        if follows_value and (found["value"] or token in "[{"):
            tokens.append(",")
        tokens.append(token)
        follows_value = bool(found["value"]) or token in "]}"
    return tokens
