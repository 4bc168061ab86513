"""Reads the wanted columns of CSV, TSV, JSON, JSON Lines and Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megalith.indexed_data._common.cells import parse_cell, without_surrogates
from megalith.indexed_data._common.columns import Column, has_all, key_of, value_of, with_inner_keys
from megalith.indexed_data._common.csv_files import CsvTable
from megalith.indexed_data._common.errors import FormatError, raised_as
from megalith.indexed_data._common.json_files import detect_json_lines, document_rows, parse_line
from megalith.indexed_data._common.parquet_files import ParquetTable, without_added_nulls
from megalith.indexed_data._common.table_formats import JSON_FORMATS, format_of_lines, table_format
from megalith.indexed_data._common.text_files import (
    Lines,
    Place,
    describe,
    look_ahead,
    numbered_lines,
    open_bytes,
)
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.reading.lines import stream_lines

# A row's place, and either its values or, for JSON Lines, its unparsed line, which a worker process can parse.
RawRow = tuple[Place, str | list[Any]]

_SMALLEST_WITH_CACHED_KEYS = 1 << 20  # In bytes. A smaller file is quickly read again.


class TableRow(NamedTuple):
    """One row of a table."""

    place: str
    """Where the row stands, such as "line 7", or "row 7" in a file that has no lines."""
    values: list[Any]
    """One value for each column that was asked for. Those of CSV and TSV are always text."""


def read_table(file: StrPath, columns: Sequence[Column], *, header: bool = True) -> Iterator[TableRow]:
    """Streams some columns of a CSV, TSV, JSON, JSON Lines or Parquet file.

    Only a table that is one JSON object is read whole.
    The name tells the kind, or else the first lines do. A title above the header, and empty rows, are left out.
    Without a `header`, the columns of a CSV or TSV file have only their numbers.
    """
    path = Path(file).expanduser()
    with _open_table(file, columns) as (kind, stream, lines):
        for row in raw_rows(path, stream, lines, kind, columns, header):
            yield TableRow(describe(row[0]), row_values(path, row, columns))


def column_names(file: StrPath, columns: Sequence[Column], *, every_row: bool = False) -> list[str]:
    """Returns the names of a table's columns. The expected `columns` help to tell a header from a title.

    JSON has no header, so its names are the keys of the first row, or with `every_row` those of any row.
    """
    path = Path(file).expanduser()
    if every_row and table_format(path) == "jsonl" and path.is_file():
        status = path.stat()
        if status.st_size > _SMALLEST_WITH_CACHED_KEYS:
            return list(_cached_keys(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns))
    with _open_table(file, columns) as (kind, stream, lines):
        if kind == "parquet":
            return ParquetTable(stream, str(path)).names
        if kind in JSON_FORMATS:
            return _json_keys(str(path), lines, columns, every_row)
        return CsvTable(path, lines, columns).names


def class_names(file: StrPath, column: Column) -> list[str]:
    """Returns the names that a Parquet file stores for the class numbers in a column. Other files have none."""
    if table_format(file) != "parquet":
        return []
    with raised_as(DataError), open_bytes(file) as stream:
        table = ParquetTable(stream, str(file))
        return table.class_names(column.find(table.names) or "")


def read_texts(file: StrPath, columns: Sequence[Column], *, header: bool = True) -> list[list[str]]:
    """Returns each of these columns of a table, as texts. A number is spelt out, and a missing value is empty."""
    rows = list(_text_rows(file, columns, header))
    return [[row[position] for row in rows] for position in range(len(columns))]


def read_inputs(file: StrPath, column: Column) -> list[str]:
    """Returns that column if the file's name is a table's, and otherwise the file's lines."""
    return list(stream_inputs(file, column))


def stream_inputs(file: StrPath, column: Column) -> Iterator[str]:
    """Yields the texts of `read_inputs` one at a time."""
    if not table_format(file):
        yield from stream_lines(file)
        return
    try:
        yield from (text for (text,) in _text_rows(file, [column], True))
    except DataError as error:
        raise DataError(
            f"{error} If each line is one text as it stands, end the file's name in .txt."
        ) from error


def read_cell(cell: Any, where: str) -> Any:
    """Returns the list or the dict that a text spells, as JSON, Python, pandas or NumPy print them.

    Any other cell comes back as it is. `where` names the row in an error.
    """
    try:
        value = parse_cell(cell)
    except FormatError as error:
        raise DataError(f"{where}: {error}.") from None
    if value is cell:
        return cell
    with raised_as(DataError):
        return without_surrogates(value, where)


def raw_rows(
    path: StrPath, file: BinaryIO, lines: Lines, kind: str, columns: Sequence[Column], header: bool = True
) -> Iterator[RawRow]:
    """Streams the rows of an open table, for `row_values`. Parquet is read from `file`, and the rest from `lines`."""
    if kind == "parquet":
        return _parquet_rows(str(path), file, columns)
    if kind in JSON_FORMATS:
        return _json_rows(str(path), lines, columns)
    return _csv_rows(path, lines, columns, header)


def row_values(path: StrPath, row: RawRow, columns: Sequence[Column]) -> list[Any]:
    """Returns a row's value in each column, and parses the row first if it is a line of JSON."""
    place, values = row
    name = str(path)
    where = f"{name}, {describe(place)}"
    if isinstance(values, str):
        values = _json_values(parse_line(values, name, place), columns, where)
    return [without_surrogates(value, where) for value in values]


@contextmanager
def _open_table(file: StrPath, columns: Sequence[Column]) -> Iterator[tuple[str, BinaryIO, Lines]]:
    """Yields a table's kind, its bytes and its lines. Errors of the shared readers leave the block as DataError."""
    kind = table_format(file)
    with raised_as(DataError), open_bytes(file) as stream:
        lines = numbered_lines(stream, str(Path(file).expanduser()), splits_arrays=kind in JSON_FORMATS)
        if kind is None:
            head, lines = look_ahead(lines)
            kind = format_of_lines(head, columns) or "csv"
        yield kind, stream, lines


def _text_rows(file: StrPath, columns: Sequence[Column], header: bool) -> Iterator[list[str]]:
    """Yields each row's wanted values as strings, and raises on a list or an object."""
    for row in read_table(file, columns, header=header):
        for column, value in zip(columns, row.values, strict=True):
            if not isinstance(value, str | int | float | None):
                raise DataError(
                    f"{file}, {row.place}: {column.names[0]!r} holds {str(value)[:40]}, which is no text."
                )
        yield ["" if value is None else str(value) for value in row.values]


def _csv_rows(path: StrPath, lines: Lines, columns: Sequence[Column], header: bool) -> Iterator[RawRow]:
    """Yields the line number and the wanted cells of each row of a CSV or TSV file."""
    table = CsvTable(path, lines, columns, header)
    if not table.names:
        return
    where = f"{path}, line {table.header_line}"
    positions = [table.names.index(key_of(column, table.names, where)) for column in columns]
    for line, cells in table.rows():
        yield line, [cells[position] for position in positions]


def _parquet_rows(name: str, file: BinaryIO, columns: Sequence[Column]) -> Iterator[RawRow]:
    """Yields the place and the wanted values of each row of a Parquet file, reading only those columns."""
    table = ParquetTable(file, name)
    keys = [key_of(column, table.names, name) for column in columns]
    found = [replace(column, names=[key]) for key, column in zip(keys, columns, strict=True)]
    for place, record in table.rows(list(dict.fromkeys(keys))):
        yield place, [without_added_nulls(value_of(column, record, f"{name}, {place}")) for column in found]


def _json_rows(name: str, lines: Lines, columns: Sequence[Column]) -> Iterator[RawRow]:
    """Yields each line of JSON Lines unparsed, or the wanted values of each record of a JSON document."""
    is_json_lines, lines = detect_json_lines(lines)
    if is_json_lines:
        yield from (numbered for numbered in lines if numbered[1].strip())
    else:
        for place, record in _json_records(name, lines, columns):
            yield place, _json_values(record, columns, f"{name}, {describe(place)}")


def _json_records(name: str, lines: Lines, columns: Sequence[Column]) -> Iterator[tuple[Place, Any]]:
    """Yields the rows of a JSON document. Where one column is wanted, an array of texts is that column."""
    for place, record in document_rows(name, lines, partial(has_all, columns)):
        is_item = isinstance(place, str)
        if is_item and isinstance(record, str) and len(columns) == 1:
            record = {columns[0].names[0]: record}
        yield place, record


def _json_values(record: Any, columns: Sequence[Column], where: str) -> list[Any]:
    """Returns a record's value for each column, and raises if the record is no object."""
    if not isinstance(record, dict):
        raise DataError(f'{where}: each row must be an object such as {{"{columns[0].names[0]}": "..."}}.')
    return [value_of(column, record, where) for column in columns]


def _json_keys(name: str, lines: Lines, columns: Sequence[Column], every_row: bool) -> list[str]:
    """Returns the first row's keys, those of the objects in it as `a.b`, and with `every_row` any of later rows."""
    is_json_lines, lines = detect_json_lines(lines)
    if is_json_lines:
        records = (parse_line(line, name, number) for number, line in lines if line.strip())
    else:
        records = (record for _, record in _json_records(name, lines, columns))
    if not isinstance(first := next(records, None), dict):
        return []
    keys = dict.fromkeys(with_inner_keys(first))
    for record in records if every_row else ():
        if isinstance(record, dict) and not record.keys() <= keys.keys():
            keys |= dict.fromkeys(record)
    return list(keys)


@lru_cache(maxsize=64)
def _cached_keys(path: Path, *status: int) -> list[str]:
    """Returns the keys of all rows of JSON Lines. The file is read again only if its `status` has changed."""
    with raised_as(DataError), open_bytes(path) as stream:
        return _json_keys(str(path), numbered_lines(stream, str(path)), [], every_row=True)
