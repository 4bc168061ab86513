"""Reads CSV and TSV files with a header, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from megalith.eval._errors import EvalError, quote
from megalith.eval._fields import (
    USUAL_NAMES,
    DatasetFields,
    Place,
    Records,
    candidates,
    find_key,
    has_texts,
    is_counter_name,
    is_id_name,
)
from megalith.eval._lines import LONGEST_LINE

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_LINES_ABOVE_HEADER = 20
_COLUMN_NUMBER = re.compile(r"-?[0-9]{1,6}")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    known_columns: int


def _headers(lines: Sequence[str], kind: str, named: Mapping[str, str]) -> list[_Header]:
    """The ways to read one of these lines as a header."""
    found = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS[kind]:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            if has_texts(names := [cell.strip() for cell in cells], named):
                known = sum(bool(candidates(role, names, named)) for role in USUAL_NAMES)
                is_numbered = any(name and (is_id_name(name) or is_counter_name(name)) for name in names)
                known += is_numbered and not candidates("id", names, named)
                found.append(_Header(number, delimiter, names, known))
    return found


def _numbered_header(lines: Sequence[str], kind: str, named: Mapping[str, str]) -> list[_Header]:
    """Returns a header that numbers the columns, if the label's field is a number and so the table has none."""
    if not _COLUMN_NUMBER.fullmatch(number := named.get("label", "")) or not isinstance(named, DatasetFields):
        return []
    first = next((line for line in lines if line.strip()), "")
    delimiter = next((each for each in "\t" + _DELIMITERS[kind] if each in first), "\t")
    width = (
        first.count("\t") + 1 if delimiter == "\t" else len(next(csv.reader([first], delimiter=delimiter)))
    )
    names = [number if int(number) in (place, place - width) else f"column {place}" for place in range(width)]
    return [_Header(0, delimiter, names, width)]


def is_table_header(line: str, named: Mapping[str, str]) -> bool:
    """Whether a line names two known columns, which a line of plain text is unlikely to do."""
    return any(header.known_columns > 1 for header in _headers([line], "csv", named))


def read_table(source: Iterable[str], name: str, kind: str, named: Mapping[str, str]) -> Records:
    csv.field_size_limit(
        max(csv.field_size_limit(), LONGEST_LINE)
    )  # The module has no limit but this global one.
    lines = list(source)
    headers = _numbered_header(lines, kind, named) or _headers(lines[: _LINES_ABOVE_HEADER + 1], kind, named)
    if not headers:
        raise EvalError(
            f"{name}: no header names a prediction or label column (line 1 is {quote(lines[0].strip())}); "
            "add a header such as pred,label, or name the columns with --pred-field and --label-field"
        )
    # A title above the header may itself be a word such as "Predictions".
    header = next((header for header in headers if header.known_columns > 1), headers[0])
    return Records(_records(lines, name, header, named))


def _cells(lines: list[str], name: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the line that it starts on."""
    body = lines[header.line :]
    reader = csv.reader(
        body,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if _is_unquoted_tsv(body, header) else csv.QUOTE_MINIMAL,
        skipinitialspace=header.line > 0 and f"{header.delimiter} " in lines[header.line - 1],
        strict=True,
    )
    start = header.line + 1
    try:
        for cells in reader:
            yield start, cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        raise EvalError(
            f"{name}, line {start}: the row cannot be read ({error}); put double quotes around a text that "
            "has a quote or a line break, and double each quote inside it"
        ) from None


def _is_unquoted_tsv(body: list[str], header: _Header) -> bool:
    """Whether the rows were simply joined with tabs, so that a leading quote is part of its text."""
    if header.delimiter != "\t":
        return False
    rows = [line.rstrip("\r\n").split("\t") for line in body if not line.isspace()]
    return all(len(row) == len(header.names) for row in rows) and any(
        cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for row in rows for cell in row
    )


def _records(
    lines: list[str], name: str, header: _Header, named: Mapping[str, str]
) -> Iterator[tuple[Place, Any]]:
    names = header.names
    for role in ("label", "pred"):  # A record cannot show a repeated name.
        find_key(role, names, named, f"{name}, line {header.line}")
    needed = max(position for position, column in enumerate(names, 1) if column)
    for line, cells in _cells(lines, name, header):
        if not "".join(cells).strip():
            if len(cells) < len(names) > 1:
                continue
            cells = cells or [""]
        elif len(names) > 1 and [cell.strip() for cell in cells] == names:
            continue  # Joined files repeat their header.
        if len(cells) < needed or "".join(cells[needed:]).strip():
            raise EvalError(
                f"{name}, line {line}: the row has {len(cells)} cells, but the header has {needed}; fill in "
                f"the row, or put double quotes around a text that contains {header.delimiter!r}"
            )
        yield line, dict(zip(names[:needed], cells, strict=False))
