"""Streams CSV and TSV files, as programs and spreadsheets write them."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.text.columns import Column, has_all, key_of
from megalith.indexed_data.text.opening import LONGEST_LINE, Lines, numbered_lines, open_bytes

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # A lone column's cells may hold the separator of any other locale, unquoted.
_LINES_ABOVE_HEADER = 20
_LONGEST_HEADER = 1 << 16
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_NAME = re.compile(r"([\w#][\w .:#-]{0,39})?")


class _Header(NamedTuple):
    number: int
    line: str
    separator: str
    names: list[str]

    @property
    def named(self) -> int:
        return sum(map(bool, self.names))


def _readings(number: int, line: str) -> Iterator[_Header]:
    """The line as a header, with each separator that it has."""
    for separator in [each for each in _SEPARATORS if each in line] or [_NO_SEPARATOR]:
        cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True), [])
        yield _Header(number, line, separator, [cell.strip() for cell in cells])


def is_header(line: str, columns: Sequence[Column]) -> bool:
    """Whether the line has several names, the wanted ones among them, and is not spaced as a sentence is."""
    return any(
        len(header.names) > 1
        and has_all(columns, header.names)
        and all(map(_NAME.fullmatch, header.names))
        and f"{header.separator} " not in line
        for header in _readings(1, line)
    )


def header_names(path: Path, lines: Lines, columns: Sequence[Column]) -> list[str]:
    header, _ = _find_header(path, lines, columns)
    return header.names if header else []


def delimited_rows(
    path: Path, lines: Lines, columns: Sequence[Column], has_header: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The wanted cells of each row that is not empty, after the line that it starts on."""
    csv.field_size_limit(
        max(csv.field_size_limit(), LONGEST_LINE)
    )  # The module has no limit but this global one.
    header, lines = _find_header(path, lines, columns) if has_header else _numbered_header(path, lines)
    if header is None:
        return
    names = header.names
    places = [names.index(key_of(column, names, f"{path}, line {header.number}")) for column in columns]
    width = max(place for place, name in enumerate(names, 1) if name)
    # A change of the file's line endings also changes those within its cells.
    ending = header.line[len(header.line.rstrip("\r\n")) :] or "\n"
    reader = csv.reader(
        (line.replace(ending, "\n") for _, line in lines),
        delimiter=header.separator,
        quoting=csv.QUOTE_NONE if _is_unquoted_tsv(path, header) else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{header.separator} " in header.line,
        strict=True,
    )
    start = header.number + 1
    try:
        for cells in reader:
            is_header_again = has_header and len(names) > 1 and cells == names  # As in joined files.
            if any(map(str.strip, cells)) and not is_header_again:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    raise DataError(
                        f"{path}, line {start}: the row has {len(cells)} cells, but the "
                        f"{'header' if has_header else 'first'} has {width}. Fill in "
                        f"the row, or put double quotes around a text that has {header.separator!r} or a line break."
                    )
                yield start, [cells[place] for place in places]
            start = header.number + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {start}: the row cannot be read ({error}). Put double quotes around a text that has a "
            "quote or a line break, and double each quote inside it."
        ) from None


def _find_header(path: Path, lines: Lines, columns: Sequence[Column]) -> tuple[_Header | None, Lines]:
    """The first line that has the columns, or else the likeliest header; and the lines below it."""
    head: list[tuple[int, str]] = []
    columns = [column for column in columns if not column.is_numbered]  # Almost any line has those.
    for numbered in itertools.islice(lines, _LINES_ABOVE_HEADER + 1):
        head.append(numbered)
        if len(numbered[1]) > _LONGEST_HEADER:
            break
    readings = [header for numbered in head for header in _readings(*numbered) if header.named]
    if not columns:
        readings.sort(key=lambda header: (header.number, header.separator != "\t", -header.named))
    fitting = [
        header for header in readings if has_all(columns, header.names) and not _is_row(header, readings)
    ]
    if fitting and fitting[0].named == 1 and fitting[0].names[0]:  # It may be a title, such as "Text".
        fitting = [
            header for header in fitting if header.named > 1 and is_header(header.line, columns)
        ] or fitting
    tabular = [header for header in readings if header.named > 1 and all(map(_NAME.fullmatch, header.names))]
    header = next(iter(fitting or tabular or readings), None)
    if header is None and any(line.strip() for _, line in lines):
        raise DataError(
            f"{path} has no header in its first {len(head)} lines. Remove the empty rows above it."
        )
    return header, itertools.chain(head[header.number :] if header else (), lines)


def _numbered_header(path: Path, lines: Lines) -> tuple[_Header | None, Lines]:
    """One that numbers the cells of the first row, for a file that has none."""
    number, line = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if not line:
        return None, lines
    text = line.rstrip("\r\n")
    ending = line[len(text) :]
    rows: Lines = itertools.chain([(number, line)], lines)
    if "\t" in text:
        quoted = next(csv.reader([text], delimiter="\t"))
        is_quoted = any(map(_QUOTED_CELL.fullmatch, text.split("\t"))) or text.count('"') % 2 == 0
        separator, width = "\t", len(quoted if is_quoted else text.split("\t"))
    elif ".csv" in path.name.lower():
        widest = max(_readings(number, line), key=lambda header: len(header.names))
        separator, width = widest.separator, len(widest.names)
    else:  # NeMo also takes a text and its label with only a space between them.
        separator, width = "\t", min(2, len(text.split()))
        rows = ((n, "\t".join(_quoted(cell) for cell in row.rsplit(None, 1)) + "\n") for n, row in rows)
    return _Header(number - 1, ending, separator, [str(place) for place in range(width)]), rows


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _is_row(line: _Header, readings: Sequence[_Header]) -> bool:
    """A row can have a cell such as "text" too. It lies under a line as wide as itself, and holds more than names."""
    is_under_one = any(other.number < line.number and other.named >= line.named > 1 for other in readings)
    return is_under_one and any(name.isdecimal() or not _NAME.fullmatch(name) for name in line.names)


def _is_unquoted_tsv(path: Path, header: _Header) -> bool:
    """Whether the rows were simply joined with tabs, so that a leading quote is part of its text."""
    if header.separator != "\t" or not path.is_file():  # A pipe cannot be read twice.
        return False
    has_stray_quote = False
    with open_bytes(path) as file:
        for _, line in itertools.islice(numbered_lines(file, str(path)), header.number, None):
            cells = line.rstrip("\r\n").split("\t")
            if len(cells) != len(header.names) and line.strip():
                return False
            has_stray_quote = has_stray_quote or any(
                cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells
            )
    return has_stray_quote
