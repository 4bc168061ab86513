"""Streams the documents of a corpus, from tables or from plain text."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from megalith.indexed_data._common.columns import Column
from megalith.indexed_data._common.errors import raised_as
from megalith.indexed_data._common.json_files import InvalidJson
from megalith.indexed_data._common.table_formats import (
    JSON_FORMATS,
    TABLE_FORMATS,
    format_of_lines,
    table_format,
)
from megalith.indexed_data._common.text_files import (
    LONGEST_LINE,
    Lines,
    Place,
    describe,
    look_ahead,
    numbered_lines,
    too_long,
)
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.reading.input_files import InputFile, find_inputs
from megalith.indexed_data.reading.tables import RawRow, raw_rows, row_values

logger = logging.getLogger(__name__)

# A callback that takes the bytes of input read so far and their total, which is 0 for a pipe.
Progress = Callable[[int, int], None]
# A document is one text, or a list of its sentences if the file has split it already.
Document = str | list[str]

_INPUT_FORMATS = ("auto", *TABLE_FORMATS, "lines", "paragraphs", "files")
_CHUNK_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class Chunk:
    """Holds consecutive rows of one file. Lines of JSON are not yet parsed, so that a worker process can do that."""

    file: str
    columns: list[Column]
    rows: list[RawRow]
    characters: int

    def documents(self) -> list[list[Document]]:
        """Returns a list of the chunk's documents for each column."""
        documents: list[list[Document]] = [[] for _ in self.columns]
        with _corpus_errors():
            for row in self.rows:
                values = row_values(self.file, row, self.columns)
                for column, value, found in zip(self.columns, values, documents, strict=True):
                    found.append(self._document(row[0], column, value))
        return documents

    def _document(self, place: Place, column: Column, value: Any) -> Document:
        """Returns a cell as a document, and raises unless it holds text."""
        if isinstance(value, str) or (
            isinstance(value, list) and all(isinstance(item, str) for item in value)
        ):
            return value
        if value is None:
            return ""
        raise DataError(
            f"{self.file}, {describe(place)}: {column.names[0]!r} holds {str(value)[:40]}, but it must hold a "
            "string, or a list of them."
        )


def read_documents(
    inputs: StrPath | Iterable[StrPath],
    *,
    json_keys: Sequence[str] = ("text",),
    input_format: str = "auto",
    progress: Progress | None = None,
    whole: bool = True,
) -> Iterator[str]:
    """Yields each document of some files, URLs or glob patterns, once for each key or column of `json_keys`.

    `input_format` is a table (`csv`, `tsv`, `json`, `jsonl`, `parquet`), or plain text whose documents are `lines`,
    `paragraphs` (separated by blank lines) or whole `files`. `auto` chooses a table or `lines` for each file. It
    refuses a file whose documents may be paragraphs, unless `whole` is false because their ends do not matter.
    A list of sentences is joined with spaces. `progress` is called with the bytes read so far and their total.
    """
    for chunk in read_chunks(find_inputs(inputs), key_list(json_keys), input_format, progress, whole):
        for document in itertools.chain.from_iterable(zip(*chunk.documents(), strict=True)):
            yield document if isinstance(document, str) else " ".join(document)


def key_list(json_keys: Sequence[str]) -> list[str]:
    """Returns the keys without repeats. A single text is one key."""
    return [json_keys] if isinstance(json_keys, str) else list(dict.fromkeys(json_keys))


def read_chunks(
    files: Sequence[InputFile],
    keys: list[str],
    input_format: str,
    progress: Progress | None,
    whole: bool = True,
) -> Iterator[Chunk]:
    """Yields the rows of the files in chunks. The arguments are those of `read_documents`."""
    if input_format not in _INPUT_FORMATS:
        raise DataError(f"The input format {input_format!r} is not one of {', '.join(_INPUT_FORMATS)}.")
    columns = [Column([key], "--json-keys") for key in keys]
    done, total = 0, sum(file.size for file in files)
    for file in files:
        with _corpus_errors(), file.open() as stream:
            rows = None
            for rows, characters in _in_chunks(_rows(file.name, stream, columns, input_format, whole)):
                if progress:
                    progress(
                        done + (file.size if stream.closed or not stream.seekable() else stream.tell()), total
                    )
                yield Chunk(file.name, columns, rows, characters)
            if rows is None:
                logger.warning("%s is empty.", file.name)
        done += file.size


@contextmanager
def _corpus_errors() -> Iterator[None]:
    """Raises the shared readers' errors as DataError, with a hint for plain text that was taken for JSON."""
    with raised_as(DataError):
        try:
            yield
        except InvalidJson as error:
            raise DataError(f"{error} If it is a corpus of plain text, add --input-format lines.") from None


def _in_chunks(rows: Iterator[RawRow]) -> Iterator[tuple[list[RawRow], int]]:
    """Yields lists of rows with about `_CHUNK_CHARACTERS` characters, and their exact number."""
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += _num_characters(row[1])
        if size >= _CHUNK_CHARACTERS:
            yield chunk, size
            chunk, size = [], 0
    if chunk:
        yield chunk, size


def _num_characters(value: Any) -> int:
    return 1 + (sum(map(_num_characters, value)) if isinstance(value, list) else len(str(value)))


def _rows(path: str, file: BinaryIO, columns: list[Column], kind: str, whole: bool) -> Iterator[RawRow]:
    """Streams the rows of one open file. If `kind` is "auto", the file's name or first lines decide it."""
    if kind == "auto":
        kind = table_format(path) or kind
    lines = numbered_lines(file, path, splits_arrays=kind in JSON_FORMATS)
    if kind == "auto":
        head, lines = look_ahead(lines)
        kind = format_of_lines(head, columns) or "lines"
        if kind == "lines" and whole:
            _refuse_paragraphs(path, head)
    if kind in TABLE_FORMATS:
        return raw_rows(path, file, lines, kind, columns)
    if [column.names[0] for column in columns] != ["text"]:
        raise DataError(
            f"{path} is plain text, which has no keys or columns such as {columns[-1].names[0]!r}."
        )
    return ((number, [text]) for number, text in _plain_documents(path, lines, kind))


def _refuse_paragraphs(path: str, head: list[str]) -> None:
    """Raises if the text has blocks of lines, since blank lines may separate documents, chapters or nothing."""
    blocks = [list(block) for has_text, block in itertools.groupby(map(str.strip, head), bool) if has_text]
    if sum(len(block) > 1 for block in blocks) > 2:
        raise DataError(
            f"{path} has runs of lines between blank ones, so it is unclear where its documents end. Add "
            "--input-format paragraphs if blank lines separate them, --input-format lines if each line is one, or "
            "--input-format files if the whole file is one."
        )


def _plain_documents(path: str, lines: Lines, kind: str) -> Lines:
    """Yields the first line number and the text of each line, paragraph or whole file, as `kind` says."""
    lines = ((number, line.rstrip("\r\n")) for number, line in lines)
    if kind == "lines":
        yield from (numbered for numbered in lines if numbered[1].strip())
        return
    for has_text, group in itertools.groupby(lines, lambda line: kind == "files" or bool(line[1].strip())):
        if has_text:
            first, text = next(group)
            texts, size = [text], len(text)
            for _, text in group:
                texts.append(text)
                if (size := size + len(text) + 1) > LONGEST_LINE:
                    raise too_long(path, first)
            yield first, "\n".join(texts)
