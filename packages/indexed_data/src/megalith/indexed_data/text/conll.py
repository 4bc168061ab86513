"""Reads CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from megalith.indexed_data._common.conll import CONLL_NAME, conll_sentences, has_tagged_words
from megalith.indexed_data._common.errors import FormatError
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.files import StrPath
from megalith.indexed_data.text.lines import stream_lines
from megalith.indexed_data.text.tables import TableRow


def is_conll(file: StrPath, is_tag: Callable[[str], bool]) -> bool:
    """Returns whether the file's name says so, or its first lines each have a word and one of these tags."""
    if "conll" in Path(file).name.lower() or CONLL_NAME.search(str(file)):
        return True
    return Path(file).expanduser().is_file() and has_tagged_words(islice(stream_lines(file), 50), is_tag)


def read_conll(file: StrPath, columns: Sequence[int | None] = (None, None)) -> Iterator[TableRow]:
    """Yields each sentence's words, and its tags unless `columns` has only the words' number.

    None stands for the usual column: the first and the last, or in CoNLL-U the form and the universal part of speech.
    """
    try:
        for line, values in conll_sentences(stream_lines(file), columns):
            yield TableRow(f"line {line}", values)
    except FormatError as error:
        raise DataError(f"{file}, {error}") from None
