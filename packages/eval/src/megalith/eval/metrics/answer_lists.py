"""Reads a list of answers that is written out in one cell, as JSON, Python, pandas or NumPy print it."""

import re
from typing import Any

from megalith.eval._common.cells import parse_cell
from megalith.eval._common.errors import raised_as
from megalith.eval.errors import EvalError

_OPENING = re.compile(r"""\s*(array\(\s*)?(\[\s*(["'{\]]|np\.)|\{\s*["'])""")


def answers_in(cell: str) -> Any:
    """Returns the answers in a cell that spells a list, or SQuAD's {"text": [...]}. Any other comes back as it is."""
    if not _OPENING.match(cell):
        return cell
    with raised_as(EvalError):
        answers = value = parse_cell(cell)
    if isinstance(value, dict):
        answers = (
            [value] if isinstance(value.get("text"), str) and "answer_start" in value else value.get("text")
        )
    if not isinstance(answers, list):
        return cell
    return cell if any(isinstance(answer, dict) and "text" not in answer for answer in answers) else answers
