"""Reads CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

from collections.abc import Iterator, Sequence

from megalith.indexed_data._common.conll import conll_sentences
from megalith.indexed_data._common.errors import FormatError
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.files import StrPath
from megalith.indexed_data.text.lines import stream_lines
from megalith.indexed_data.text.tables import TableRow


def read_conll(file: StrPath, columns: Sequence[int | None] = (None, None)) -> Iterator[TableRow]:
    """Yields each sentence's words, and its tags unless `columns` has only the words' number.

    None stands for the usual column: the first and the last, or in CoNLL-U the form and the universal part of speech.
    """
    try:
        for line, values in conll_sentences(stream_lines(file), columns):
            yield TableRow(f"line {line}", values)
    except FormatError as error:
        raise DataError(f"{file}, {error}") from None
