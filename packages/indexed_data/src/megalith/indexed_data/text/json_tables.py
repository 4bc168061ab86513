"""Streams JSON Lines, and reads whole JSON documents: arrays, and the shapes that pandas writes."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megalith.indexed_data._common.json_documents import rows_of_object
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


def json_keys(path: Path, lines: Lines, columns: Sequence[Column], every_row: bool) -> list[str]:
    """Returns the first row's keys, those of the objects in it as `a.b`, and with `every_row` any of later rows."""
    filled = (numbered for numbered in lines if numbered[1].strip())
    head = list(itertools.islice(filled, 2))
    lines = itertools.chain(head, filled)
    if _are_records(head):
        records = (_parsed(line, f"{path}, line {number}") for number, line in lines)
    else:
        records = (record for _, record in _document_rows(path, lines, columns))
    if not isinstance(first := next(records, None), dict):
        return []
    inner = [f"{key}.{name}" for key, value in first.items() if isinstance(value, dict) for name in value]
    keys = dict.fromkeys([*first, *inner])
    for record in records if every_row else ():
        if isinstance(record, dict) and not record.keys() <= keys.keys():
            keys |= dict.fromkeys(record)
    return list(keys)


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
    return rows_of_object(document, partial(has_all, columns)) if isinstance(document, dict) else None
