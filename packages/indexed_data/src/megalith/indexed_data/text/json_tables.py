"""Streams JSON Lines, and reads whole JSON documents: arrays, and the shapes that pandas writes."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.text.columns import Column, has_all, value_of
from megalith.indexed_data.text.opening import LONGEST_LINE, Lines, too_long

# Python writes a missing value of pandas' as NaN.
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
_SPACE = re.compile(r"\s*")


def json_rows(path: Path, lines: Lines, columns: Sequence[Column]) -> Iterator[tuple[str, str | list[Any]]]:
    """Each row's place and values. A line of JSON Lines is left for `parse_line`, which a worker can call."""
    filled = (numbered for numbered in lines if numbered[1].strip())
    head = list(itertools.islice(filled, 2))
    if _are_records(head):
        yield from ((f"line {number}", line) for number, line in itertools.chain(head, filled))
    elif head:
        for place, record in _document_rows(path, itertools.chain(head, filled), columns):
            yield place, _values(record, columns, f"{path}, {place}")


def first_keys(path: Path, lines: Lines, columns: Sequence[Column]) -> list[str]:
    """Those of the first row, and then those of the objects in it, as `a.b`."""
    filled = (numbered for numbered in lines if numbered[1].strip())
    head = list(itertools.islice(filled, 2))
    if _are_records(head):
        record = _parsed(head[0][1], f"{path}, line {head[0][0]}")
    else:
        _, record = next(_document_rows(path, itertools.chain(head, filled), columns), ("", None))
    if not isinstance(record, dict):
        return []
    return [
        *record,
        *(f"{key}.{name}" for key, value in record.items() if isinstance(value, dict) for name in value),
    ]


def _are_records(head: Sequence[tuple[int, str]]) -> bool:
    return len(head) == 2 and not (head[0][1].lstrip()[0] == "[" or head[0][1].rstrip()[-1] in "{[")


def parse_line(line: str, columns: Sequence[Column], where: str) -> list[Any]:
    return _values(_parsed(line, where), columns, where)


def _parsed(line: str, where: str) -> Any:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        raise _broken(where, error) from None


def _values(record: Any, columns: Sequence[Column], where: str) -> list[Any]:
    if not isinstance(record, dict):
        raise DataError(f'{where}: each row must be an object such as {{"{columns[0].names[0]}": "..."}}.')
    return [value_of(column, record, where) for column in columns]


def _broken(where: str, error: Exception) -> DataError:
    if not isinstance(error, json.JSONDecodeError):
        return DataError(f"{where}: this JSON is nested too deeply, or has a number of thousands of digits.")
    near = error.doc[max(0, error.pos - 10) : error.pos + 10]
    return DataError(
        f"{where}: this is not a complete JSON object ({error.msg}: column {error.colno}, near {near!r}). "
        "Mend or remove this line. If it is a corpus of plain text, add --input-format lines."
    )


def _document_rows(path: Path, lines: Lines, columns: Sequence[Column]) -> Iterator[tuple[str, Any]]:
    """The rows of each top-level value: one in a JSON document, many in the output of jq."""
    parts: list[str] = []
    size = 0
    for number, line in lines:
        if (size := size + len(line)) > LONGEST_LINE:
            raise too_long(str(path), number)
        parts += ["\n"] * (number - 1 - len(parts)) + [line.rstrip("\r\n") + "\n"]
    text, number, start, end = "".join(parts), 1, 0, 0
    del parts
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        number, start = number + text.count("\n", start, space.end()), space.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            last = text.count("\n")  # Where a text that is cut short ends.
            raise _broken(f"{path}, line {min(getattr(error, 'lineno', number), last)}", error) from None
        items = _items(value, columns)
        if items is None:
            yield f"line {number}", value
        else:
            yield from ((f"item {count}", item) for count, item in enumerate(items, 1))


def _items(document: Any, columns: Sequence[Column]) -> list[Any] | None:
    """The rows of a value that is a whole table."""
    if isinstance(document, list):
        is_lone_column = len(columns) == 1 and all(isinstance(item, str) for item in document)
        return [{columns[0].names[0]: item} for item in document] if is_lone_column else document
    if not isinstance(document, dict):
        return None
    if has_all(columns, list(document)):
        # By default pandas writes each column as an object, keyed by the index.
        index = next(iter(document.values()))
        if all(isinstance(cells, dict) and cells.keys() == index.keys() for cells in document.values()):
            return [{name: cells[row] for name, cells in document.items()} for row in index]
        return None
    if document and all(isinstance(row, dict) and has_all(columns, list(row)) for row in document.values()):
        return list(document.values())
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case {"data": list(rows)}:
            return rows
    return None
