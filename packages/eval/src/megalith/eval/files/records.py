"""Opens a file of any format as a stream of records, through the readers that training uses."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any, NamedTuple

from megalith.eval._common.conll import CONLL_NAME, LINES_TO_JUDGE, conll_sentences, has_tagged_words
from megalith.eval._common.csv_files import CsvTable, is_header
from megalith.eval._common.parquet_files import ParquetTable, without_added_nulls
from megalith.eval._common.table_formats import JSON_FORMATS, table_format
from megalith.eval._common.text_files import (
    Lines,
    Place,
    display_name,
    example_lines,
    numbered_lines,
    open_bytes,
)
from megalith.eval.errors import EvalError, quote_some
from megalith.eval.files.fields import Fields
from megalith.eval.files.json_records import json_records
from megalith.eval.metrics.entities import is_entity_tag

FORMATS = ("json", "jsonl", "csv", "tsv", "parquet", "conll", "text")

_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([{"]|$))')


class Records(NamedTuple):
    """The contents of an open file."""

    format: str
    items: Iterator[tuple[Place, Any]]
    """Each record, after its place in the file. A valid record is a dict, in which numbers are text."""
    fixed_keys: Mapping[str, str] | None = None
    """The key of each role, for a file whose fields have no names. The role "text" is its prediction or label."""
    class_names: Callable[[str], Sequence[str]] = lambda column: ()
    """Gives the names that the file stores for the class numbers in a column."""


def open_records(
    files: ExitStack, path: str, format: str | None, fields: Fields, needed: Sequence[str], takes_tags: bool
) -> Records:
    """Opens a file, which `files` will close. With no `format`, its name decides, or else its first lines do.

    `needed` are the roles that a table's header must have. `takes_tags` says that the metric scores tags.
    """
    name, file = display_name(path), files.enter_context(open_bytes(path))
    is_forced = format is not None
    format = format or ("conll" if CONLL_NAME.search(path) else table_format(path))
    if format == "parquet":
        table = ParquetTable(file, name)
        rows = ((place, _parquet_record(record)) for place, record in table.rows())
        return Records(format, rows, class_names=table.class_names)

    lines = numbered_lines(file, name, splits_arrays=format in JSON_FORMATS)
    may_be_conll = takes_tags and not is_forced and format in (None, "tsv")
    head = _first_lines(lines, LINES_TO_JUDGE if may_be_conll else 0)
    if not head:
        raise EvalError(f"{name} is empty; there is nothing to score")
    lines, texts = chain(head, lines), [line for _, line in head]
    if may_be_conll and has_tagged_words(texts, is_entity_tag):
        format = "conll"
    format = format or _format_of_text(texts, fields, needed)

    if format in JSON_FORMATS:
        return Records(format, *json_records(name, lines, fields))
    if format in ("csv", "tsv"):
        return Records(format, _csv_records(path, lines, fields, needed))
    if format == "conll":
        sentences = conll_sentences(example_lines(lines, name), (None, fields.label_number), name)
        records = ((line, {"input": " ".join(words), "tags": tags}) for line, (words, tags) in sentences)
        return Records(format, records, {"text": "tags", "input": "input"})
    examples = enumerate(example_lines(lines, name), 1)
    return Records(format, ((number, {"text": text}) for number, text in examples), {"text": "text"})


def _first_lines(lines: Lines, more: int) -> list[tuple[int, str]]:
    """Takes the lines up to the first that is not blank, and `more` lines after it."""
    head = []
    for numbered in lines:
        head.append(numbered)
        if numbered[1].strip():
            break
    return [*head, *islice(lines, more)]


def _format_of_text(head: Sequence[str], fields: Fields, needed: Sequence[str]) -> str:
    """Returns the format of a file whose name says nothing.

    Only the first line counts, since a model's prediction on a later line may look like anything.
    """
    first = next(filter(str.strip, head), "")
    if _JSON_START.match(first):
        return "json"
    return "csv" if _is_headerless(fields) or is_header(first, fields.columns(needed)) else "text"


def _is_headerless(fields: Fields) -> bool:
    """Returns whether the user numbered the label's column in a file of references, which so has no header."""
    return fields.dataset is not None and fields.label_number is not None


def _csv_records(
    path: str, lines: Lines, fields: Fields, needed: Sequence[str]
) -> Iterator[tuple[Place, Any]]:
    """Yields each row by its columns' names. Empty rows are among them, since they may be examples."""
    table = CsvTable(path, lines, fields.columns(needed), has_header=not _is_headerless(fields))
    if not (names := table.names):
        return
    if _is_headerless(fields):
        names = [
            fields.named["label"]
            if fields.label_number in (number, number - len(names))
            else f"column {number}"
            for number in range(len(names))
        ]
    where = f"{display_name(path)}, line {max(1, table.header_line)}"
    if not fields.is_row(names):
        raise EvalError(
            f"{where}: no header names a prediction or label column among {quote_some(names)}; add a header such "
            "as pred,label, or name the columns with --pred-field and --label-field"
        )
    for role in ("label", "pred"):  # This refuses a repeated name, which a record would hide.
        fields.find(role, names, where)
    names = names[: max(position for position, name in enumerate(names, 1) if name)]
    for line, cells in table.rows(keep_empty=True):
        yield line, dict(zip(names, cells, strict=False))


def _parquet_record(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a row of Parquet as the same row of JSON would be read."""
    return {
        key: value if isinstance(value, str) else _numbers_as_text(without_added_nulls(value))
        for key, value in record.items()
    }


def _numbers_as_text(value: Any) -> Any:
    """Returns the value with a text for each number, and None for NaN, which marks a missing value."""
    if isinstance(value, dict):
        return {key: _numbers_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_numbers_as_text, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, bool) else str(value)
