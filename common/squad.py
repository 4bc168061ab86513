"""Walks the questions of a dataset in SQuAD's JSON."""

from collections.abc import Iterator
from typing import Any

from .errors import FormatError


def squad_questions(paragraphs: Any, where: str) -> Iterator[tuple[dict[str, Any], int, dict[str, Any]]]:
    """Yields each question of one article after its paragraph and its number in that paragraph.

    `where` names the article in an error.
    """
    advice = "Give each article a list of paragraphs, and each paragraph a context and a list of qas."
    if not _are_objects(paragraphs):
        raise FormatError(f"{where}: this is not in SQuAD's form. {advice}")
    for paragraph in paragraphs:
        if not _are_objects(paragraph.get("qas")):
            raise FormatError(f"{where}: there is no 'qas' with a list of questions. {advice}")
        for number, question in enumerate(paragraph["qas"], 1):
            yield paragraph, number, question


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
