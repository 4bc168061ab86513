"""Reads the wanted columns of CSV, TSV, JSON, JSON Lines and Parquet files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.files import StrPath
from megalith.indexed_data.text.columns import Column, key_of, value_of
from megalith.indexed_data.text.delimited import delimited_rows, header_names, is_header
from megalith.indexed_data.text.json_tables import first_keys, json_rows, parse_line
from megalith.indexed_data.text.lines import read_lines
from megalith.indexed_data.text.opening import Lines, look_ahead, numbered_lines, open_bytes

TABLE_FORMATS = ("csv", "tsv", "json", "jsonl", "parquet")

# A row's place, and its values or the line of JSON that has them.
RawRow = tuple[str, str | list[Any]]

_SUFFIX = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|pq)(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
_OTHER_SUFFIXES = {"ndjson": "jsonl", "pq": "parquet"}
# The start or the end of a record, so that a line torn at either end is still known for JSON.
_JSON_LINE = re.compile(r"""\s*(\[\s*)?\{\s*(["']|$)|.*"\s*\}\s*$""")
_SURROGATE = re.compile("[\ud800-\udfff]")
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
    """Streams some columns of a CSV, TSV, JSON, JSON Lines or Parquet file. Only a JSON array is read whole.

    The name tells the kind, or else the first lines do. A title above the header, and empty rows, are left out.
    Without a `header`, the columns of a CSV or TSV file have only their numbers.
    """
    path = Path(file).expanduser()
    with open_bytes(file) as stream:
        kind, lines = _kind_and_lines(path, stream, columns)
        for row in raw_rows(path, stream, lines, kind, columns, header):
            yield TableRow(row[0], row_values(path, row, columns))


def column_names(file: StrPath, columns: Sequence[Column]) -> list[str]:
    """All the names that a table has, or its first row. The expected `columns` help to tell a header from a title."""
    path = Path(file).expanduser()
    with open_bytes(file) as stream:
        kind, lines = _kind_and_lines(path, stream, columns)
        if kind == "parquet":
            with _open_parquet(path, stream) as table:
                return _parquet_names(table)
        return (first_keys if kind in ("json", "jsonl") else header_names)(path, lines, columns)


def _kind_and_lines(path: Path, stream: BinaryIO, columns: Sequence[Column]) -> tuple[str, Lines]:
    lines = numbered_lines(stream, str(path))
    if kind := table_format(path):
        return kind, lines
    head, lines = look_ahead(lines)
    return format_of_lines(head, columns) or "csv", lines


def read_texts(file: StrPath, columns: Sequence[Column], *, header: bool = True) -> list[list[str]]:
    """Each of these columns of a table, as texts. A number is spelt out, and a missing value is empty."""
    texts: list[list[str]] = [[] for _ in columns]
    for row in read_table(file, columns, header=header):
        for column, value, found in zip(columns, row.values, texts, strict=True):
            if not isinstance(value, str | int | float | None):
                raise DataError(
                    f"{file}, {row.place}: {column.names[0]!r} holds {str(value)[:40]}, which is no text."
                )
            found.append("" if value is None else str(value))
    return texts


def read_inputs(file: StrPath, column: Column) -> list[str]:
    """That column, if the file's name is a table's, and otherwise its lines."""
    if not table_format(file):
        return read_lines(file)
    try:
        return read_texts(file, [column])[0]
    except DataError as error:
        raise DataError(
            f"{error} If each line is one text as it stands, end the file's name in .txt."
        ) from error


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
    return list(
        map(mended, parse_line(values, columns, f"{path}, {place}") if isinstance(values, str) else values)
    )


def mended(value: Any) -> Any:
    """Scraped text has halves of emoji, which JSON can spell but no tokenizer takes."""
    if isinstance(value, list):
        return [mended(item) if isinstance(item, str) else item for item in value]
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()  # Many times faster than a search.
        except UnicodeEncodeError:
            return _SURROGATE.sub("\ufffd", value)
    return value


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
        found = [Column([key], column.option) for key, column in zip(keys, columns, strict=True)]
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            where = f"{path}, row {number}"
            yield f"row {number}", [value_of(column, record, where) for column in found]
