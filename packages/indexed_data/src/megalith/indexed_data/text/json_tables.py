"""Streams JSON Lines and JSON arrays, and reads whole the objects that pandas writes."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megalith.indexed_data._common.json_documents import rows_of_object
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.text.columns import Column, has_all, value_of
from megalith.indexed_data.text.opening import LONGEST_LINE, Lines, too_long

# Python writes a missing value of pandas' as NaN.
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
_SIGN = re.compile(r"\S")
_CHARACTERS_AT_ONCE = 1 << 16
_LONGEST_TOKEN = 16  # Such as -Infinity, or an escape that is cut in two.


def json_rows(path: Path, lines: Lines, columns: Sequence[Column]) -> Iterator[tuple[str, str | list[Any]]]:
    """Each row's place and values. A line of JSON Lines is left for `parse_line`, which a worker can call."""
    head, lines = _first_lines(lines)
    if _are_records(head):
        yield from ((f"line {number}", line) for number, line in lines if line.strip())
    else:
        for place, record in _Documents(path, lines, columns).rows():
            yield place, _values(record, columns, f"{path}, {place}")


def json_keys(path: Path, lines: Lines, columns: Sequence[Column], every_row: bool) -> list[str]:
    """Returns the first row's keys, those of the objects in it as `a.b`, and with `every_row` any of later rows."""
    head, lines = _first_lines(lines)
    if _are_records(head):
        records = (_parsed(line, f"{path}, line {number}") for number, line in lines if line.strip())
    else:
        records = (record for _, record in _Documents(path, lines, columns).rows())
    if not isinstance(first := next(records, None), dict):
        return []
    inner = [f"{key}.{name}" for key, value in first.items() if isinstance(value, dict) for name in value]
    keys = dict.fromkeys([*first, *inner])
    for record in records if every_row else ():
        if isinstance(record, dict) and not record.keys() <= keys.keys():
            keys |= dict.fromkeys(record)
    return list(keys)


def _first_lines(lines: Lines) -> tuple[list[tuple[int, str]], Lines]:
    """Returns the first two lines that are not blank, and all lines but the blank ones among those."""
    head = list(itertools.islice((numbered for numbered in lines if numbered[1].strip()), 2))
    return head, itertools.chain(head, lines)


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


class _Documents:
    """Reads top-level values: one in a JSON document, many in the output of jq. An array is read item by item."""

    def __init__(self, path: Path, lines: Lines, columns: Sequence[Column]) -> None:
        self._path, self._lines, self._columns = path, lines, columns
        self._text, self._place = "", 0
        self._first_line = self._last_line = 1
        """The numbers of the lines at which the text starts and ends."""

    def rows(self) -> Iterator[tuple[str, Any]]:
        while sign := self._next_sign():
            if sign == "[":
                items: Iterable[Any] | None = self._array()
            else:
                self._forget_read_text()
                line, value = self._first_line, self._value()
                items = (
                    rows_of_object(value, partial(has_all, self._columns))
                    if isinstance(value, dict)
                    else None
                )
            if items is None:
                yield f"line {line}", value
            for count, item in enumerate(items or (), 1):
                is_lone_text = isinstance(item, str) and len(self._columns) == 1
                yield f"item {count}", {self._columns[0].names[0]: item} if is_lone_text else item

    def _array(self) -> Iterator[Any]:
        self._place += 1
        sign = self._next_sign()
        while sign != "]":
            yield self._value()
            if (sign := self._next_sign()) not in (",", "]"):
                raise self._error(json.JSONDecodeError("Expecting ',' delimiter", self._text, self._place))
            if sign == ",":
                self._place += 1
                self._next_sign()
        self._place += 1

    def _next_sign(self) -> str:
        """Skips white space, and returns the next character, or nothing at the end."""
        while not (found := _SIGN.search(self._text, self._place)):
            self._place = len(self._text)
            if not self._read_more():
                return ""
        self._place = found.start()
        return found[0]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_more()):
                    raise self._error(error) from None
            except (ValueError, RecursionError) as error:
                raise self._error(error) from None
            else:
                if end - self._place > LONGEST_LINE:
                    raise too_long(str(self._path), self._first_line + self._text.count("\n", 0, end))
                self._place = end
                return value

    def _read_more(self) -> bool:
        """Doubles the unread text at least, so that a large value is parsed only a few times."""
        unread, parts = len(self._text) - self._place, []
        size, last_line = unread, self._last_line
        for number, line in self._lines:
            parts.append("\n" * (number - last_line) + line.rstrip("\r\n"))
            size, last_line = size + len(line), number
            if unread > LONGEST_LINE:
                raise too_long(str(self._path), number)
            if size > 2 * unread + _CHARACTERS_AT_ONCE:
                break
        if parts:
            self._forget_read_text()
            self._text, self._last_line = "".join([self._text, *parts]), last_line
        return bool(parts)

    def _forget_read_text(self) -> None:
        self._first_line += self._text.count("\n", 0, self._place)
        self._text, self._place = self._text[self._place :], 0

    def _error(self, error: Exception) -> DataError:
        line = self._first_line + self._text.count("\n", 0, getattr(error, "pos", self._place))
        return _broken(f"{self._path}, line {line}", error)
