"""Reads text files that hold one example a line."""

from collections.abc import Iterator
from itertools import zip_longest

from megalith.indexed_data._common.errors import raised_as
from megalith.indexed_data._common.text_files import display_name, example_lines, numbered_lines, open_bytes
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.paths import StrPath


def read_lines(file: StrPath) -> list[str]:
    """Returns the lines of a text file, or of standard input for "-", without their endings. Blank lines are kept.

    A carriage return alone ends a line only in a file that has no line feed at all.
    """
    return list(stream_lines(file))


def stream_lines(file: StrPath) -> Iterator[str]:
    """Yields the lines of `read_lines` one at a time."""
    name = display_name(file)
    with raised_as(DataError), open_bytes(file) as stream:
        yield from example_lines(numbered_lines(stream, name), name)


def read_text(file: StrPath) -> str:
    """Returns the whole of a text file, with a line feed in place of each CRLF."""
    with raised_as(DataError), open_bytes(file) as stream:
        return "".join(line for _, line in numbered_lines(stream, display_name(file))).replace("\r\n", "\n")


def read_pairs(source_file: StrPath, target_file: StrPath) -> tuple[list[str], list[str]]:
    """Returns the lines of two files, in which line i of one belongs to line i of the other."""
    pairs = list(stream_pairs(source_file, target_file))
    return [source for source, _ in pairs], [target for _, target in pairs]


def stream_pairs(source_file: StrPath, target_file: StrPath) -> Iterator[tuple[str, str]]:
    """Yields the pairs of `read_pairs` one at a time, and raises at the end if the files differ in length."""
    paired, surplus, has_text, longer = 0, 0, False, source_file
    for source, target in zip_longest(stream_lines(source_file), stream_lines(target_file)):
        if source is not None and target is not None:
            paired += 1
            yield source, target
        else:
            longer = target_file if source is None else source_file
            surplus, has_text = surplus + 1, has_text or bool((source or target or "").strip())
    if surplus:
        sources, targets = (paired + surplus * (file == longer) for file in (source_file, target_file))
        fix = "Give each source line one target line; look for a text that runs over two lines."
        raise DataError(
            f"{source_file} has {sources:,} lines and {target_file} has {targets:,}, so {longer} has no partner "
            f"from line {paired + 1}. {fix if has_text else 'Remove the blank lines at its end.'}"
        )
    if not paired:
        raise DataError(f"{source_file} and {target_file} are empty. Give files with one example a line.")
