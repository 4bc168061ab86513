"""Reads text files that hold one example a line."""

from collections.abc import Iterator
from itertools import zip_longest

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.files import StrPath
from megalith.indexed_data.text.opening import display_name, numbered_lines, open_bytes


def read_lines(file: StrPath) -> list[str]:
    """The lines of a text file, or of standard input for "-", without their endings.

    Only a line feed ends a line, with or without a carriage return before it. Blank lines are kept.
    """
    return list(stream_lines(file))


def read_text(file: StrPath) -> str:
    """The whole of a text file, with a line feed for each line's ending."""
    with open_bytes(file) as stream:
        return "".join(line for _, line in numbered_lines(stream, display_name(file))).replace("\r\n", "\n")


def stream_lines(file: StrPath) -> Iterator[str]:
    """`read_lines`, one line at a time."""
    name = display_name(file)
    with open_bytes(file) as stream:
        for number, line in numbered_lines(stream, name, "\n"):
            if number == 1 and not line.endswith("\n") and "\r" in line[:-1]:
                raise DataError(
                    f"{name} ends its lines with carriage returns alone. Save it with LF or CRLF endings."
                )
            yield line.removesuffix("\n").removesuffix("\r")


def read_pairs(source_file: StrPath, target_file: StrPath) -> tuple[list[str], list[str]]:
    """The lines of two files in which line i of one belongs to line i of the other."""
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
