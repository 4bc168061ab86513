"""Walks the questions of a dataset in SQuAD's JSON."""

from collections.abc import Iterator
from typing import Any

from .errors import FormatError


def squad_questions(paragraphs: Any, where: str) -> Iterator[tuple[dict[str, Any], int, dict[str, Any]]]:
    """Yields each question of one article after its paragraph and its number in that paragraph.

    `where` names the article in an error.
    """
    if not _are_objects(paragraphs) or not all(_are_objects(one.get("qas")) for one in paragraphs):
        raise FormatError(
            f"{where}: this is not in SQuAD's form. Give each article a list of paragraphs, and each paragraph a "
            "context and a list of qas."
        )
    for paragraph in paragraphs:
        for number, question in enumerate(paragraph["qas"], 1):
            yield paragraph, number, question


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
