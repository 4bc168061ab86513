"""Finds users' files, and streams their lines, however they are encoded or compressed."""

import glob
import io
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from xopen import xopen

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.files import StrPath

LONGEST_LINE = 1 << 27  # Characters. The longest documents of public corpora have a few tens of millions.

# Each line, with its ending, after its number.
Lines = Iterator[tuple[int, str]]

_HEAD_CHARACTERS = 1 << 21  # Room for several long documents.
_NOT_TEXT = (
    "Save the file as UTF-8, as `iconv -f cp1252 -t utf-8` does for Western European Windows. Save a workbook as "
    "CSV, unpack a zip or tar archive, and end a Parquet file's name in .parquet."
)


def find_files(inputs: StrPath | Iterable[StrPath]) -> list[Path]:
    """The files that these names and glob patterns stand for."""
    patterns = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [path for pattern in patterns for path in _expand(pattern)]


def _expand(pattern: StrPath) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name its files with a pattern, such as '{path}/*.jsonl'.")
    if path.exists():
        return [path]
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207 (it may be absolute)
    if files := [match for match in matches if not match.is_dir()]:
        return files
    raise DataError(f"{pattern}: there is no such file, and none matches it as a pattern.")


def display_name(path: StrPath) -> str:
    return "standard input" if path == "-" else str(path)


@contextmanager
def open_bytes(path: StrPath) -> Iterator[BinaryIO]:
    """A file, or standard input for "-"."""
    if path == "-":
        stream: Any = sys.stdin.buffer
        yield stream if hasattr(stream, "peek") else io.BufferedReader(io.BytesIO(stream.read()))
        return
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise DataError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    with file:
        yield file


def numbered_lines(file: BinaryIO, name: str, newline: str = "", *, splits_arrays: bool = False) -> Lines:
    """Lines end at LF, CRLF or CR, or only at `newline` if it is given. The file may be closed afterwards.

    With `splits_arrays`, the long lines of a file that starts with "[" come in pieces, which have the same number.
    """
    number = 0
    try:
        stream: Any = xopen(file, "rb", threads=0)
        head = stream.peek(4)
        with io.TextIOWrapper(stream, encoding := json.detect_encoding(head), newline=newline) as text:
            if splits_arrays and head[:64].decode(encoding, "ignore").lstrip().startswith("["):
                for piece in iter(lambda: text.readline(_HEAD_CHARACTERS), ""):
                    yield number + 1, piece
                    number += piece.endswith(("\n", "\r"))
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
                if len(line) > LONGEST_LINE:
                    raise too_long(name, number)
                if "\0" in line:
                    raise DataError(f"{name}, line {number}: a zero byte is not text. {_NOT_TEXT}")
                # Joining files leaves their byte-order marks at the start of later lines.
                yield number, line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)
        raise DataError(
            f"{name}, line {number}: the byte {error.object[error.start]:#04x} is not {error.encoding.upper()} "
            f"text. {_NOT_TEXT}"
        ) from error
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has an error type of its own.
        raise DataError(
            f"{name} is cut short or damaged after line {number} ({error}). Copy or download it again."
        ) from error


def look_ahead(lines: Lines) -> tuple[list[str], Lines]:
    """The first lines, and all the lines again."""
    head, size = [], 0
    while size < _HEAD_CHARACTERS and (numbered := next(lines, None)):
        head.append(numbered)
        size += len(numbered[1])
    return [line for _, line in head], itertools.chain(head, lines)


def too_long(name: str, line: int) -> DataError:
    return DataError(
        f"{name}, line {line}: a line, a document or a JSON object may have {LONGEST_LINE:,} characters at most. "
        "Split it, or save the file with one document or example a line."
    )
