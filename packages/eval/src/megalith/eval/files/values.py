"""Reads a field's value as a text, a prediction or a list of references."""

from collections.abc import Sequence
from typing import Any

from megalith.eval.errors import EvalError, quote
from megalith.eval.metrics.base import ListText
from megalith.eval.metrics.entities import join_tags
from megalith.eval.metrics.numbers import read_number


def read_text(value: Any, field: str) -> str:
    """Returns the value as a text, and raises if it is null, a list or an object."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    raise EvalError(f"{field!r} is {'null' if value is None else quote(value)}; it must be a text")


def read_prediction(value: Any, field: str, takes_scores: bool, takes_tags: bool) -> str:
    """Returns a prediction as one text. A list is tags, the n-best answers of transformers' run_qa, or scores."""
    if isinstance(value, list):
        if takes_tags:
            return join_tags(read_text(tag, field) for tag in value)
        if value and all(isinstance(answer, dict) and "text" in answer for answer in value):
            best = max(value, key=lambda answer: read_number(str(answer.get("probability"))) or 0)
            return read_text(best["text"], field)
        if takes_scores:
            return ListText.of(["nan" if score is None else read_text(score, field) for score in value])
    return read_text(value, field)


def read_references(value: Any, field: str) -> Sequence[str]:
    """Returns the texts of a label: one text, a list, SQuAD's list of {"text": ...}, or {"text": [...]}."""
    if isinstance(value, str):
        return (value,)
    if isinstance(value, list):
        for answer in value:
            if not isinstance(answer, str):
                texts = (one.get("text", one) if isinstance(one, dict) else one for one in value)
                return [read_text(text, field) for text in texts]
        return value
    if isinstance(value, dict) and "text" in value:
        return read_references(value["text"], field)
    if value is None:
        raise EvalError(f"{field!r} is null; give a text, or [] for an unanswerable question")
    return (read_text(value, field),)
