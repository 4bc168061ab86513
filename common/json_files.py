"""Streams JSON Lines and JSON arrays, and reads the tables that pandas writes as one JSON object."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .errors import FormatError
from .text_files import LONGEST_LINE, Lines, Place, too_long

# Tells whether an object with these keys is a row of the table.
IsRow = Callable[[list[str]], bool]

_NOT_SPACE = re.compile(r"\S")
_COMMA = re.compile(r"\s*,\s*(?=\S)")
_CHARACTERS_AT_ONCE = 1 << 16
_LONGEST_TOKEN = 16  # Such as -Infinity, or an escape that is cut in two.
_GROWTH = 8  # An incomplete value is parsed again with this many times the text.


class InvalidJson(FormatError):
    """A file that was taken for JSON cannot be parsed."""


def json_decoder(**options: Any) -> json.JSONDecoder:
    """Returns a decoder that allows control characters in a text, and reads NaN, pandas' missing value, as None."""
    return json.JSONDecoder(strict=False, parse_constant=lambda _: None, **options)


_DECODER = json_decoder()


def detect_json_lines(lines: Lines) -> tuple[bool, Lines]:
    """Returns whether each line is a value of its own, even if one of the first two is broken, and the lines again."""
    head = list(itertools.islice((numbered for numbered in lines if numbered[1].strip()), 2))
    lines = itertools.chain(head, lines)
    if len(head) < 2:
        return False, lines
    first, second = (line.strip() for _, line in head)
    is_closed = first[-1] == "}" or (second[0] == "{" and first[-1] not in "{[,:")
    return first[0] != "[" and is_closed, lines


def parse_line(line: str, name: str, number: Place, decoder: json.JSONDecoder = _DECODER) -> Any:
    """Returns the value on one line of JSON Lines. The file's `name` and the line's `number` are for errors."""
    try:
        return decoder.decode(line)
    except (ValueError, RecursionError) as error:
        raise _invalid(name, number, error) from None


def document_rows(
    name: str, lines: Lines, is_row: IsRow, decoder: json.JSONDecoder = _DECODER
) -> Iterator[tuple[Place, Any]]:
    """Yields each row of a JSON file whose values may span lines, with its place.

    The rows of an array, which is streamed, and of a table that is one object have places such as "item 3". Any other
    top-level value is one row, whose place is its line number. The output of jq has many of those.
    """
    reader = _JsonReader(name, lines, decoder)
    while character := reader.peek():
        items: Iterable[Any] | None
        if character == "[":
            items = reader.array_items()
        else:
            line, value = reader.line_number(), reader.value()
            items = _rows_of_object(value, is_row) if isinstance(value, dict) else None
            if items is None:
                yield line, value
        for count, item in enumerate(items or (), 1):
            yield f"item {count}", item


def _rows_of_object(document: dict[str, Any], is_row: IsRow) -> list[Any] | None:
    """Returns the rows of a table in pandas' columns, index, split or table form, or None for any other object."""
    if document and is_row(list(document)):
        # By default pandas writes each column as an object, keyed by the index.
        index = next(iter(document.values()))
        if all(isinstance(cells, dict) and cells.keys() == index.keys() for cells in document.values()):
            return [{name: cells[row] for name, cells in document.items()} for row in index]
        return None
    if document and all(isinstance(row, dict) and is_row(list(row)) for row in document.values()):
        return list(document.values())
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case {"data": list(rows)}:
            return rows
    return None


def _invalid(name: str, line: Place, error: Exception) -> InvalidJson:
    """Returns the error to show for one that the json module raised."""
    where = f"{name}, line {line}"
    if not isinstance(error, json.JSONDecodeError):
        return InvalidJson(
            f"{where}: this JSON is nested too deeply, or has a number of thousands of digits."
        )
    position = min(error.pos, len(error.doc.rstrip()))  # The json module would skip the line's ending.
    column = position - error.doc.rfind("\n", 0, position)
    near = error.doc[max(0, position - 10) : position + 10]
    return InvalidJson(
        f"{where}: this is not a complete JSON object ({error.msg}: column {column}, near {near!r}). "
        "Repair or remove this line."
    )


class _JsonReader:
    """Parses one JSON value after another from a buffer, which holds only a part of the file."""

    def __init__(self, name: str, lines: Lines, decoder: json.JSONDecoder) -> None:
        self._name, self._lines, self._decoder = name, lines, decoder
        self._buffer, self._position = "", 0
        self._last_line = 1  # The buffer ends on this line.
        self._known_position, self._known_line = 0, 1  # Line breaks are counted on from here.

    def peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def line_number(self) -> int:
        """Returns the number of the line that the reader has reached."""
        self._known_line += self._buffer.count("\n", self._known_position, self._position)
        self._known_position = self._position
        return self._known_line

    def value(self) -> Any:
        """Parses the value that starts here, and reads more of the file for as long as it is incomplete."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _LONGEST_TOKEN
                if not ((is_near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise self._error(error) from None
            except FormatError:  # The decoder's own hooks may raise one.
                raise
            except (ValueError, RecursionError) as error:
                raise self._error(error) from None
            else:
                size, self._position = end - self._position, end
                if size > LONGEST_LINE:
                    raise too_long(self._name, self.line_number())
                return value

    def array_items(self) -> Iterator[Any]:
        """Yields the items of the array that starts here."""
        self._position += 1
        character = self.peek()
        while character != "]":
            yield self.value()
            if comma := _COMMA.match(
                self._buffer, self._position
            ):  # Most often the next item is in the buffer.
                self._position = comma.end()
                continue
            character = self.peek()
            if character == ",":
                self._position += 1
                self.peek()
            elif character != "]":
                error = json.JSONDecodeError("Expecting ',' delimiter", self._buffer, self._position)
                raise self._error(error)
        self._position += 1

    def _read_more(self) -> bool:
        """Drops the parsed text and multiplies the rest, so that a large value is parsed only a few times.

        Returns False at the end of the file.
        """
        unparsed = len(self._buffer) - self._position
        wanted = min(_GROWTH * unparsed, LONGEST_LINE) + _CHARACTERS_AT_ONCE
        parts, size, last_line = [], unparsed, self._last_line
        for number, line in self._lines:
            if unparsed > LONGEST_LINE:
                raise too_long(self._name, number)
            parts.append("\n" * (number - last_line) + line.rstrip("\r\n"))
            size, last_line = size + len(line), number
            if size > wanted:
                break
        if parts:
            self.line_number()
            rest = [self._buffer[self._position :]] if unparsed else []  # Joining one part does not copy it.
            self._buffer, self._last_line = "".join(rest + parts), last_line
            self._position = self._known_position = 0
        return bool(parts)

    def _error(self, error: Exception) -> InvalidJson:
        self._position = getattr(error, "pos", self._position)
        return _invalid(self._name, self.line_number(), error)
