"""Reads the questions of a file in SQuAD's JSON."""

from collections.abc import Iterator

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.files import StrPath
from megalith.indexed_data.text.columns import Column
from megalith.indexed_data.text.tables import TableRow, read_table


def read_squad(file: StrPath) -> Iterator[TableRow]:
    """Each question's text, context, answers as the file has them (None without that key), and id."""
    for article in read_table(file, [Column(["paragraphs"], "each article")]):
        try:
            for paragraph in article.values[0]:
                context = paragraph["context"]
                for number, asked in enumerate(paragraph["qas"], 1):
                    name = asked.get("id")
                    place = f"{article.place}, question {number}" if name is None else f"question {name}"
                    answers = [] if asked.get("is_impossible") is True else asked.get("answers")
                    yield TableRow(place, [asked["question"], context, answers, name])
        except (KeyError, TypeError, AttributeError) as error:
            lack = f"there is no {error}" if isinstance(error, KeyError) else "this is not in SQuAD's form"
            raise DataError(
                f"{file}, {article.place}: {lack}. Give each paragraph a context and a list of qas, and each of "
                "those a question and its answers."
            ) from None
