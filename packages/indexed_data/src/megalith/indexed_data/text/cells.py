"""Makes a cell's value safe to use: whole characters, and no endless nesting."""

import re
from typing import Any

from megalith.indexed_data._common.cells import parse_cell
from megalith.indexed_data._common.errors import FormatError
from megalith.indexed_data.errors import DataError

_DEEPEST = 64
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_cell(cell: Any, where: str) -> Any:
    """Returns the list or the dict that a text spells, as JSON, Python, pandas or NumPy do.

    Any other cell comes back as it is. `where` names the row in an error.
    """
    try:
        value = parse_cell(cell)
    except FormatError as error:
        raise DataError(f"{where}: {error}.") from None
    return cell if value is cell else mended(value, where)


def mended(value: Any, where: str, depth: int = 0) -> Any:
    """Replaces the halves of emoji that scraped text has. JSON can spell them, but no tokenizer takes them."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()  # This is many times faster than a search.
            except UnicodeEncodeError:
                return _SURROGATE.sub("\ufffd", value)
    elif depth > _DEEPEST:
        raise DataError(
            f"{where}: lists and objects are nested over {_DEEPEST} deep. Mend or remove the row."
        )
    elif isinstance(value, list):
        return [mended(item, where, depth + 1) for item in value]
    elif isinstance(value, dict):
        return {mended(key, where): mended(item, where, depth + 1) for key, item in value.items()}
    return value
