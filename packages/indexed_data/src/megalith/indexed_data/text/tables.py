"""Reads the wanted columns of CSV, TSV, JSON, JSON Lines and Parquet files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megalith.indexed_data._common.parquet import stored_class_names, without_filler
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.files import StrPath
from megalith.indexed_data.text.cells import mended
from megalith.indexed_data.text.columns import Column, key_of, value_of
from megalith.indexed_data.text.delimited import delimited_rows, header_names, is_header
from megalith.indexed_data.text.json_tables import json_keys, json_rows, parse_line
from megalith.indexed_data.text.lines import stream_lines
from megalith.indexed_data.text.opening import Lines, look_ahead, numbered_lines, open_bytes

TABLE_FORMATS = ("csv", "tsv", "json", "jsonl", "parquet")

# A row's place, and its values or the line of JSON that has them.
RawRow = tuple[str, str | list[Any]]

_SUFFIX = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|pq)(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
_OTHER_SUFFIXES = {"ndjson": "jsonl", "pq": "parquet"}
# The start or the end of a record, so that a line torn at either end is still known for JSON.
_JSON_LINE = re.compile(r"""\s*(\[\s*)?\{\s*(["']|$)|.*"\s*\}\s*$""")
_READ_AGAIN_BYTES = 1 << 20
_PARQUET_BYTES, _PARQUET_ROWS = 1 << 20, 128  # Read at once.


class TableRow(NamedTuple):
    place: str
    """Such as "line 7", or "row 7" where a file has no lines."""
    values: list[Any]
    """One for each column that was asked for. Those of CSV and TSV are always text."""


def table_format(file: StrPath) -> str | None:
    """The kind of table that a file's name stands for, or None."""
    found = _SUFFIX.search(Path(file).name)
    return _OTHER_SUFFIXES.get(found[1].lower(), found[1].lower()) if found else None


def read_table(file: StrPath, columns: Sequence[Column], *, header: bool = True) -> Iterator[TableRow]:
    """Streams some columns of a CSV, TSV, JSON, JSON Lines or Parquet file.

    Only a table that is one JSON object is read whole.
    The name tells the kind, or else the first lines do. A title above the header, and empty rows, are left out.
    Without a `header`, the columns of a CSV or TSV file have only their numbers.
    """
    path = Path(file).expanduser()
    with open_bytes(file) as stream:
        kind, lines = _kind_and_lines(path, stream, columns)
        for row in raw_rows(path, stream, lines, kind, columns, header):
            yield TableRow(row[0], row_values(path, row, columns))


def column_names(file: StrPath, columns: Sequence[Column], *, every_row: bool = False) -> list[str]:
    """Returns the names of a table's columns. The expected `columns` help to tell a header from a title.

    JSON has no header, so its names are the keys of the first row, or with `every_row` those of any row.
    """
    path = Path(file).expanduser()
    if (
        every_row
        and table_format(path) == "jsonl"
        and path.is_file()
        and path.stat().st_size > _READ_AGAIN_BYTES
    ):
        status = path.stat()
        return list(_all_keys(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns))
    with open_bytes(file) as stream:
        kind, lines = _kind_and_lines(path, stream, columns)
        if kind == "parquet":
            with _open_parquet(path, stream) as table:
                return _parquet_names(table)
        if kind in ("json", "jsonl"):
            return json_keys(path, lines, columns, every_row)
        return header_names(path, lines, columns)


@lru_cache(maxsize=64)
def _all_keys(path: Path, *status: int) -> list[str]:
    """Reads a large file of JSON Lines once, however many readers ask for its keys."""
    with open_bytes(path) as stream:
        return json_keys(path, numbered_lines(stream, str(path)), [], every_row=True)


def class_names(file: StrPath, column: Column) -> list[str]:
    """Returns the names that a Parquet file stores for the class numbers in a column; none for other files."""
    if table_format(file) != "parquet":
        return []
    with open_bytes(file) as stream, _open_parquet(Path(file), stream) as table:
        return stored_class_names(table.schema_arrow, column.find(_parquet_names(table)) or "")


def _kind_and_lines(path: Path, stream: BinaryIO, columns: Sequence[Column]) -> tuple[str, Lines]:
    kind = table_format(path)
    lines = numbered_lines(stream, str(path), splits_arrays=kind in ("json", "jsonl"))
    if kind:
        return kind, lines
    head, lines = look_ahead(lines)
    return format_of_lines(head, columns) or "csv", lines


def read_texts(file: StrPath, columns: Sequence[Column], *, header: bool = True) -> list[list[str]]:
    """Returns each of these columns of a table, as texts. A number is spelt out, and a missing value is empty."""
    rows = list(_text_rows(file, columns, header))
    return [[row[place] for row in rows] for place in range(len(columns))]


def read_inputs(file: StrPath, column: Column) -> list[str]:
    """Returns that column, if the file's name is a table's, and otherwise its lines."""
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


def _text_rows(file: StrPath, columns: Sequence[Column], header: bool) -> Iterator[list[str]]:
    for row in read_table(file, columns, header=header):
        for column, value in zip(columns, row.values, strict=True):
            if not isinstance(value, str | int | float | None):
                raise DataError(
                    f"{file}, {row.place}: {column.names[0]!r} holds {str(value)[:40]}, which is no text."
                )
        yield ["" if value is None else str(value) for value in row.values]


def format_of_lines(head: Sequence[str], columns: Sequence[Column]) -> str | None:
    """The kind of table that begins so, or None."""
    filled = [line for line in head if line.strip()][:5]
    if any(map(_JSON_LINE.match, filled)):
        return "jsonl"
    return "csv" if any(is_header(line, columns) for line in filled) else None


def raw_rows(
    path: Path, file: BinaryIO, lines: Lines, kind: str, columns: Sequence[Column], header: bool = True
) -> Iterator[RawRow]:
    if kind == "parquet":
        return _parquet_rows(path, file, columns)
    if kind in ("json", "jsonl"):
        return json_rows(path, lines, columns)
    return ((f"line {number}", cells) for number, cells in delimited_rows(path, lines, columns, header))


def row_values(path: Path, row: RawRow, columns: Sequence[Column]) -> list[Any]:
    place, values = row
    where = f"{path}, {place}"
    return [
        mended(value, where)
        for value in (parse_line(values, columns, where) if isinstance(values, str) else values)
    ]


@contextmanager
def _open_parquet(path: Path, file: BinaryIO) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        yield parquet.ParquetFile(file, buffer_size=_PARQUET_BYTES, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(
            f"{path} is not a whole Parquet file ({error}). Copy or download it again."
        ) from error


def _parquet_names(table: Any) -> list[str]:
    from pyarrow.types import is_struct

    schema = table.schema_arrow
    return [
        *schema.names,
        *(leaf.name for field in schema if is_struct(field.type) for leaf in field.flatten()),
    ]


def _parquet_rows(path: Path, file: BinaryIO, columns: Sequence[Column]) -> Iterator[RawRow]:
    with _open_parquet(path, file) as table:
        facts, keys = table.metadata, [key_of(column, _parquet_names(table), str(path)) for column in columns]
        size = sum(facts.row_group(group).total_byte_size for group in range(facts.num_row_groups))
        at_once = max(1, min(_PARQUET_ROWS, _PARQUET_BYTES * facts.num_rows // max(1, size)))
        batches = table.iter_batches(at_once, columns=list(dict.fromkeys(keys)), use_threads=False)
        found = [replace(column, names=[key]) for key, column in zip(keys, columns, strict=True)]
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            where = f"{path}, row {number}"
            yield f"row {number}", [without_filler(value_of(column, record, where)) for column in found]
