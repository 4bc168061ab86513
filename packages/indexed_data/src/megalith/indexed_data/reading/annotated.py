"""Reads the two annotated formats that are not tables: CoNLL's tagged words, and SQuAD's questions."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from megalith.indexed_data._common.columns import Column
from megalith.indexed_data._common.conll import CONLL_NAME, LINES_TO_JUDGE, conll_sentences, has_tagged_words
from megalith.indexed_data._common.errors import raised_as
from megalith.indexed_data._common.squad import squad_questions
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.reading.lines import stream_lines
from megalith.indexed_data.reading.tables import TableRow, read_table


def is_conll(file: StrPath, is_tag: Callable[[str], bool]) -> bool:
    """Returns whether the file's name says that it is CoNLL, or its first lines each have a word and a tag."""
    if "conll" in Path(file).name.lower() or CONLL_NAME.search(str(file)):
        return True
    is_file = Path(file).expanduser().is_file()  # A pipe cannot be read twice.
    return is_file and has_tagged_words(islice(stream_lines(file), LINES_TO_JUDGE), is_tag)


def read_conll(file: StrPath, columns: Sequence[int | None] = (None, None)) -> Iterator[TableRow]:
    """Yields each sentence's words, and its tags unless `columns` has only the words' number.

    None stands for the usual column: the first and the last, or in CoNLL-U the form and the universal part of speech.
    """
    with raised_as(DataError):
        for line, values in conll_sentences(stream_lines(file), columns, str(file)):
            yield TableRow(f"line {line}", values)


def read_squad(file: StrPath) -> Iterator[TableRow]:
    """Yields each question's text, context, answers and id. The last two are None if the file lacks them."""
    with raised_as(DataError):
        for article in read_table(file, [Column(["paragraphs"], "each article")]):
            where = f"{file}, {article.place}"
            for paragraph, number, question in squad_questions(article.values[0], where):
                name = question.get("id")
                place = f"{article.place}, question {number}" if name is None else f"question {name}"
                answers = [] if question.get("is_impossible") is True else question.get("answers")
                try:
                    values = [question["question"], paragraph["context"], answers, name]
                except KeyError as error:
                    raise DataError(
                        f"{where}: there is no {error}. Give each paragraph a context, and each of its qas a "
                        "question and its answers."
                    ) from None
                yield TableRow(place, values)
