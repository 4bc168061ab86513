"""Reads the answers that share one cell, as JSON, Python, pandas or NumPy spell them."""

import re
from typing import Any

from megalith.eval._common.cells import parse_cell

_OPENING = re.compile(r"""\s*(array\(\s*)?(\[\s*(["'{\]]|np\.)|\{\s*["'])""")


def answers_in(cell: str) -> Any:
    """A list of answers, or SQuAD's {"text": [...]}. Any other cell is one answer, and comes back as it is."""
    if not _OPENING.match(cell):
        return cell
    answers = value = parse_cell(cell)
    if isinstance(value, dict):
        answers = (
            [value] if isinstance(value.get("text"), str) and "answer_start" in value else value.get("text")
        )
    if not isinstance(answers, list):
        return cell
    return cell if any(isinstance(answer, dict) and "text" not in answer for answer in answers) else answers
