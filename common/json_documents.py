"""The shapes in which pandas writes a whole table as one JSON object."""

from collections.abc import Callable
from typing import Any


def rows_of_object(document: dict[str, Any], has_columns: Callable[[list[str]], bool]) -> list[Any] | None:
    """Returns the table's rows, or None if the object is no table. `has_columns` knows a row by its keys."""
    if document and has_columns(list(document)):
        # By default pandas writes each column as an object, keyed by the index.
        index = next(iter(document.values()))
        if all(isinstance(cells, dict) and cells.keys() == index.keys() for cells in document.values()):
            return [{name: cells[row] for name, cells in document.items()} for row in index]
        return None
    if document and all(isinstance(row, dict) and has_columns(list(row)) for row in document.values()):
        return list(document.values())
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case {"data": list(rows)}:
            return rows
    return None
