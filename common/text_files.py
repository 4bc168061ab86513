"""Opens a user's file and streams its lines, however they are encoded or compressed."""

import io
import itertools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from xopen import xopen

from .errors import FormatError, printable
from .urls import check_local

STANDARD_INPUT = "-"
LONGEST_LINE = 1 << 28  # In characters. A whole dataset may be one line of JSON.

StrPath = str | os.PathLike[str]
# Each line's number, counted from 1, and its text with its line ending.
Lines = Iterator[tuple[int, str]]
# Where a row stands in its file: a line number, or words such as "item 3" where there are no lines to count.
Place = int | str

_HEAD_CHARACTERS = 1 << 21  # This is room for several long documents.
_NOT_TEXT = (
    "Save the file as UTF-8, as `iconv -f cp1252 -t utf-8` does for Western European Windows. Save a workbook as "
    "CSV, unpack a zip or tar archive, and end a Parquet file's name in .parquet."
)


def display_name(path: StrPath) -> str:
    """Returns what messages call this file."""
    return "standard input" if path == STANDARD_INPUT else printable(str(path))


def describe(place: Place) -> str:
    """Returns a row's place in words, such as "line 7"."""
    return f"line {place}" if isinstance(place, int) else place


@contextmanager
def open_bytes(path: StrPath) -> Iterator[BinaryIO]:
    """Opens a file for reading bytes. The path "-" stands for standard input."""
    if path == STANDARD_INPUT:
        stream: Any = sys.stdin.buffer
        yield stream if hasattr(stream, "peek") else io.BufferedReader(io.BytesIO(stream.read()))
        return
    check_local(path, "A file of this kind")
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise FormatError(
            f"{display_name(path)} cannot be read ({error.strerror}). Check the path."
        ) from error
    with file:
        yield file


def numbered_lines(file: BinaryIO, name: str, *, splits_arrays: bool = False) -> Lines:
    """Yields the decompressed and decoded lines of a file, which it may close. Lines end at LF, CRLF or CR.

    With `splits_arrays`, the long lines of a file that starts with "[" come in pieces that share a line number,
    so that a JSON array on one line can be streamed.
    """
    number = 0
    try:
        stream: Any = xopen(file, "rb", threads=0)
        head = stream.peek(4)
        encoding = json.detect_encoding(head)
        with io.TextIOWrapper(stream, encoding, newline="") as text:
            is_array = splits_arrays and head[:64].decode(encoding, "ignore").lstrip().startswith("[")
            most_characters = _HEAD_CHARACTERS if is_array else LONGEST_LINE + 1
            while line := text.readline(most_characters):
                if len(line) > LONGEST_LINE:
                    raise too_long(name, number + 1)
                if "\0" in line:
                    raise FormatError(f"{name}, line {number + 1}: a zero byte is not text. {_NOT_TEXT}")
                # Joining files leaves their byte-order marks at the start of later lines.
                yield number + 1, line.removeprefix("\ufeff")
                if not is_array or line[-1] in "\r\n":
                    number += 1
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)
        raise FormatError(
            f"{name}, line {number}: the byte {error.object[error.start]:#04x} is not {error.encoding.upper()} "
            f"text. {_NOT_TEXT}"
        ) from error
    except (FormatError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has an error type of its own.
        if getattr(error, "is_user_error", False):  # The store that holds the file has failed.
            raise
        raise FormatError(
            f"{name} is cut short or damaged after line {number} ({error}). Copy or download it again."
        ) from error


def example_lines(lines: Lines, name: str) -> Iterator[str]:
    """Yields the lines of a file that has one example on each, without their endings. Blank lines are kept.

    A carriage return alone is part of its text, since it would otherwise shift all later examples. It ends a line
    only in a file that has no line feed at all.
    """
    pieces: list[str] = []
    number = size = 0
    for _, line in lines:
        if not line.endswith("\n"):
            pieces.append(line)
            size += len(line)
            if size > LONGEST_LINE:
                raise too_long(name, number + 1)
            continue
        if pieces:
            line, pieces, size = "".join(pieces) + line, [], 0
        number += 1
        yield line[:-1].removesuffix("\r")
    for line in ["".join(pieces)] if number else pieces:
        if line:
            yield line.removesuffix("\r")


def look_ahead(lines: Lines) -> tuple[list[str], Lines]:
    """Returns the texts of the first lines, up to about 2 million characters, and all the lines again."""
    head, size = [], 0
    while size < _HEAD_CHARACTERS and (numbered := next(lines, None)):
        head.append(numbered)
        size += len(numbered[1])
    return [line for _, line in head], itertools.chain(head, lines)


def too_long(name: str, line: int) -> FormatError:
    """Returns the error for a text of more than `LONGEST_LINE` characters."""
    return FormatError(
        f"{name}, line {line}: a line, a document or a JSON object may have {LONGEST_LINE:,} characters at most. "
        "Split it, or save the file with one document or example a line."
    )
