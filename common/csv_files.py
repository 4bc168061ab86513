"""Streams CSV and TSV files, as programs and spreadsheets write them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .columns import Column, has_all
from .errors import FormatError
from .text_files import (
    LONGEST_LINE,
    STANDARD_INPUT,
    Lines,
    StrPath,
    display_name,
    look_ahead,
    numbered_lines,
    open_bytes,
)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # The cells of a table with one column may hold any separator, unquoted.
_LINES_ABOVE_HEADER = 20
_LONGEST_HEADER = 1 << 16
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_COLUMN_NAME = re.compile(r"([\w#][\w .:#-]{0,39})?")


class _Header(NamedTuple):
    """One way to read a line as a table's header."""

    line_number: int
    line: str
    separator: str
    names: list[str]

    @property
    def num_named(self) -> int:
        """Returns the number of columns whose name is not empty."""
        return sum(map(bool, self.names))

    @property
    def has_only_names(self) -> bool:
        """Returns whether every cell is as short and as plain as a column's name usually is."""
        return all(map(_COLUMN_NAME.fullmatch, self.names))

    def num_found(self, columns: Sequence[Column]) -> int:
        """Returns how many of these columns the header has."""
        return sum(column.find(self.names) is not None for column in columns)


class CsvTable:
    """A CSV or TSV file whose header has been found. Its rows can be read once.

    The expected `columns` tell the header from any title above it, and so decide the separator. Without a header,
    the columns are named by their numbers, from "0". An empty file has no `names`.
    """

    def __init__(
        self, path: StrPath, lines: Lines, columns: Sequence[Column], has_header: bool = True
    ) -> None:
        self._path, self._name, self._has_header = path, display_name(path), has_header
        if has_header:
            header, self._lines = _find_header(self._name, lines, columns)
        else:
            header, self._lines = _numbered_header(Path(path), lines)
        self._header = header or _Header(0, "", _NO_SEPARATOR, [])
        self.names, self.header_line = self._header.names, self._header.line_number

    def rows(self, *, keep_empty: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yields the line on which each row starts, and its cells, which reach at least to the last named column.

        A row of empty cells is left out unless `keep_empty` is set. A blank line is such a row only in a table with
        one column.
        """
        if not (names := self.names):
            return
        width = max(position for position, name in enumerate(names, 1) if name)
        repeated_header = names if self._has_header and len(names) > 1 else None  # Joined files have those.
        reader = csv.reader(self._texts(), **self._dialect())
        start = self.header_line + 1
        try:
            for cells in reader:
                if not any(map(str.strip, cells)):
                    if keep_empty and max(len(cells), 1) >= len(names):
                        yield start, cells or [""]
                elif len(cells) < width or (len(cells) > width and any(map(str.strip, cells[width:]))):
                    raise self._wrong_width(start, len(cells), width)
                elif cells != repeated_header:
                    yield start, cells
                start = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise FormatError(
                f"{self._name}, line {start}: the row cannot be read ({error}). Put double quotes around a text "
                "that has a quote or a line break, and double each quote inside it."
            ) from None

    def _texts(self) -> Iterator[str]:
        """Yields the lines with LF for the file's line ending, since a change of endings also reaches into cells."""
        header = self._header.line
        ending = header[len(header.rstrip("\r\n")) :] or "\n"
        for _, line in self._lines:
            yield line.replace(ending, "\n")

    def _dialect(self) -> dict[str, Any]:
        """Returns the arguments with which the csv module reads this file."""
        # The module's limit on a cell's length is global, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        separator = self._header.separator
        return {
            "delimiter": separator,
            "quoting": csv.QUOTE_NONE if separator == "\t" and self._is_unquoted() else csv.QUOTE_MINIMAL,
            "skipinitialspace": f"{separator} " in self._header.line,
            "strict": True,
        }

    def _is_unquoted(self) -> bool:
        """Returns whether the rows were simply joined with tabs. A pipe is judged by its first lines."""
        if self._path == STANDARD_INPUT or not Path(self._path).expanduser().is_file():
            head, self._lines = look_ahead(self._lines)
            return _has_literal_quotes(head, len(self.names))
        with open_bytes(self._path) as file:
            below_header = itertools.islice(numbered_lines(file, self._name), self.header_line, None)
            return _has_literal_quotes((line for _, line in below_header), len(self.names))

    def _wrong_width(self, line: int, found: int, expected: int) -> FormatError:
        return FormatError(
            f"{self._name}, line {line}: the row has {found} cells, but the "
            f"{'header' if self._has_header else 'first'} has {expected}. Fill in the row, or put double quotes "
            f"around a text that has {self._header.separator!r} or a line break."
        )


def is_header(line: str, columns: Sequence[Column]) -> bool:
    """Returns whether a line is surely a header with these columns, and not a line of plain text.

    A space after each separator makes it look like a sentence, so then it must name two of the columns.
    """
    return any(
        len(header.names) > 1
        and has_all(columns, header.names)
        and header.has_only_names
        and (f"{header.separator} " not in line or header.num_found(columns) > 1)
        for header in _possible_headers(1, line)
    )


def _possible_headers(line_number: int, line: str) -> Iterator[_Header]:
    """Yields the line as a header, once for each separator that it contains."""
    for separator in [each for each in _SEPARATORS if each in line] or [_NO_SEPARATOR]:
        cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True), [])
        yield _Header(line_number, line, separator, [cell.strip() for cell in cells])


def _find_header(name: str, lines: Lines, columns: Sequence[Column]) -> tuple[_Header | None, Lines]:
    """Returns the header, or None for an empty file, and the lines below it."""
    head: list[tuple[int, str]] = []
    for numbered in itertools.islice(lines, _LINES_ABOVE_HEADER + 1):
        head.append(numbered)
        if len(numbered[1]) > _LONGEST_HEADER:
            break
    candidates = [header for numbered in head for header in _possible_headers(*numbered) if header.num_named]
    if not candidates:
        if any(line.strip() for _, line in lines):
            raise FormatError(
                f"{name} has no header in its first {len(head)} lines. Remove the empty rows above it."
            )
        return None, lines
    # Almost any line has a column with a given number, so only named columns count.
    header = _best_header(candidates, [column for column in columns if not column.is_numbered])
    return header, itertools.chain(head[header.line_number :], lines)


def _best_header(candidates: list[_Header], columns: Sequence[Column]) -> _Header:
    """Returns the first candidate that has the columns, or else the one that looks most like a header."""
    if not columns:
        candidates.sort(key=lambda header: (header.line_number, header.separator != "\t", -header.num_named))
    fitting = [
        header
        for header in candidates
        if has_all(columns, header.names) and not _is_data_row(header, candidates)
    ]
    if not fitting:
        tabular = (header for header in candidates if header.num_named > 1 and header.has_only_names)
        return next(tabular, candidates[0])
    if fitting[0].num_named == 1 and fitting[0].names[0]:  # A lone name, such as "Text", may be a title.
        wider = [header for header in fitting if header.num_named > 1 and is_header(header.line, columns)]
        fitting = wider or fitting
    # A title such as "Predictions, second run" has fewer of the optional columns than the header does.
    return max(fitting, key=lambda header: header.num_found(columns))


def _is_data_row(line: _Header, candidates: Sequence[_Header]) -> bool:
    """Returns whether a line is a row that merely has a cell such as "text".

    Such a row lies under a line that is at least as wide, and holds something that is no column's name.
    """
    is_under_a_header = any(
        other.line_number < line.line_number and other.num_named >= line.num_named > 1 for other in candidates
    )
    return is_under_a_header and (not line.has_only_names or any(map(str.isdecimal, line.names)))


def _numbered_header(path: Path, lines: Lines) -> tuple[_Header | None, Lines]:
    """Returns a header that numbers the cells of the first row, for a file that has none, and all the rows."""
    number, line = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if not line:
        return None, lines
    text = line.rstrip("\r\n")
    ending = line[len(text) :]
    rows: Lines = itertools.chain([(number, line)], lines)
    if "\t" in text:
        is_quoted = any(map(_QUOTED_CELL.fullmatch, text.split("\t"))) or text.count('"') % 2 == 0
        cells = next(csv.reader([text], delimiter="\t")) if is_quoted else text.split("\t")
        separator, width = "\t", len(cells)
    elif ".csv" in path.name.lower():
        widest = max(_possible_headers(number, line), key=lambda header: len(header.names))
        separator, width = widest.separator, len(widest.names)
    else:  # NeMo also takes a text and its label with only a space between them.
        separator, width = "\t", min(2, len(text.split()))
        rows = ((n, "\t".join(map(_quoted, row.rsplit(None, 1))) + "\n") for n, row in rows)
    return _Header(number - 1, ending, separator, [str(position) for position in range(width)]), rows


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _has_literal_quotes(lines: Iterable[str], width: int) -> bool:
    """Returns whether every line is one row of a TSV file, and some cell starts with a quote that is only text."""
    has_stray_quote = False
    for line in lines:
        if line.count("\t") != width - 1 and line.strip():
            return False
        if not has_stray_quote and '"' in line:
            cells = line.rstrip("\r\n").split("\t")
            has_stray_quote = any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return has_stray_quote
