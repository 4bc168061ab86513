"""Reads a file as lines of text. Only a line feed ends a line, so no character of a text can shift a row."""

import codecs
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from megalith.eval._errors import EvalError, printable

STANDARD_INPUT = "-"
LONGEST_LINE = 1 << 28  # Bytes. A whole dataset may be one line of JSON.

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else printable(path)


def read_lines(path: str) -> Iterator[str]:
    """Streams the lines with their endings, without byte-order marks."""
    name = display_name(path)
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else Path(path).open("rb") as stream:
            for number, line in enumerate(_utf8_lines(stream, name), 1):
                if len(line) > LONGEST_LINE:
                    raise _too_long(name, number)
                try:
                    # Joining files with `cat` leaves marks on later lines too.
                    text = line.decode().removeprefix("\ufeff")
                except UnicodeDecodeError as error:
                    raise EvalError(
                        f"{name}, line {number}: byte {line[error.start]:#04x} is not UTF-8; "
                        "save the file as UTF-8"
                    ) from None
                if text:
                    yield text
    except OSError as error:
        raise EvalError(f"{name}: {error.strerror}; give the path of a readable file") from None


def _utf8_lines(stream: BinaryIO, name: str) -> Iterable[bytes]:
    lines = iter(partial(stream.readline, LONGEST_LINE + 1), b"")
    first = next(lines, b"")
    if len(first) > LONGEST_LINE:
        raise _too_long(name, 1)
    for encoding, marks in _WIDE_ENCODINGS.items():
        if first.startswith(marks):
            try:
                return _utf8_lines(io.BytesIO((first + stream.read()).decode(encoding).encode()), name)
            except UnicodeDecodeError:
                raise EvalError(f"{name} is broken {encoding.upper()}; save the file as UTF-8") from None
    if first.startswith(b"\x1f\x8b"):
        raise EvalError(f"{name} is compressed; unpack it, or pipe it in: zcat FILE | megalith eval -")
    if b"\0" in first:
        raise EvalError(f"{name} is not UTF-8 text; save it as JSON Lines, CSV or plain text in UTF-8")
    if not first.endswith(b"\n"):
        # The file has no line feed at all, so any carriage returns are its line ends.
        return first.splitlines(keepends=True)
    return chain([first], lines)


def _too_long(name: str, line: int) -> EvalError:
    return EvalError(
        f"{name}, line {line}: a line may have {LONGEST_LINE:,} bytes at most; write one example a line"
    )
