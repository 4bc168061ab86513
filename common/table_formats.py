"""Tells what kind of table a file is, from its name or from its first lines."""

import re
from collections.abc import Sequence
from pathlib import Path

from .columns import Column
from .csv_files import is_header
from .text_files import StrPath

TABLE_FORMATS = ("csv", "tsv", "json", "jsonl", "parquet")
JSON_FORMATS = ("json", "jsonl")

_SUFFIX = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|pq)(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
_OTHER_SUFFIXES = {"ndjson": "jsonl", "pq": "parquet"}
# This matches the start or the end of an object, so that a line that is cut at either end still counts as JSON.
_JSON_LINE = re.compile(r"""\s*(\[\s*)?\{\s*(["']|$)|.*"\s*\}\s*$""")
_LINES_TO_JUDGE = 5


def table_format(file: StrPath) -> str | None:
    """Returns the kind of table that a file's name stands for, such as "csv", or None if it stands for none."""
    found = _SUFFIX.search(Path(file).name)
    return _OTHER_SUFFIXES.get(found[1].lower(), found[1].lower()) if found else None


def format_of_lines(head: Sequence[str], columns: Sequence[Column]) -> str | None:
    """Returns the kind of table that starts with these lines, or None if they look like plain text."""
    filled = [line for line in head if line.strip()][:_LINES_TO_JUDGE]
    if any(map(_JSON_LINE.match, filled)):
        return "jsonl"
    return "csv" if any(is_header(line, columns) for line in filled) else None
