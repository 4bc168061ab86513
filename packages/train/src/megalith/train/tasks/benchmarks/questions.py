"""Reads a table of multiple-choice questions."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any, NamedTuple

from megalith.indexed_data import Column, read_cell, read_table, table_format
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.cells import label_name, text_of

USUAL_NAMES = {
    "question": ("question", "query", "prompt"),
    "choices": ("choices", "options", "endings"),
    "answer": ("answer", "answerKey", "gold", "label", "answer_index"),
}
"""The names under which each column is looked for, by its role."""


class Question(NamedTuple):
    """One row of a table."""

    where: str
    """The file and the row, for error messages."""
    text: str
    choices: list[str]
    answer: int
    """The right choice's number, from 0."""


def columns_of(named: Mapping[str, str]) -> dict[str, Column]:
    """Returns the column for each role: the one that the user named, or else the usual one."""
    return {
        role: Column([named[role]] if role in named else usual, f"--column {role}=NAME with")
        for role, usual in USUAL_NAMES.items()
    }


def read_questions(file: str, named: Mapping[str, str], header: bool | None) -> list[Question]:
    """Returns a file's questions. Raises for a row whose answer is none of its choices."""
    rows = []
    for place, cells in read_table(file, list(columns_of(named).values()), header=header is not False):
        if all(cell in (None, "") for cell in cells):
            continue
        where, (question, listed, answer) = f"{file}, {place}", cells
        choices, labels = _choices_in(listed, where)
        readings = _readings(answer, choices, labels, where)
        rows.append((where, text_of(question, where, "question"), choices, readings))
    if not rows:
        raise TrainError(f"{file} has no question. Give a file that has some.")
    if 0 < len(unasked := [where for where, text, *_ in rows if not text.strip()]) < len(rows):
        raise TrainError(f"{unasked[0]}: the question is empty. Fill it in, or remove the row.")

    # Where a row's choices are themselves numbers or letters, the other rows show how the file writes its answers.
    clear = [set(readings) for *_, readings in rows if len(set(readings.values())) == 1]
    usual = set.intersection(*clear) if clear else set()
    has_only_texts = table_format(file) in (None, "csv", "tsv")
    return [
        Question(where, text, choices, _answer(readings, usual, has_only_texts, where))
        for where, text, choices, readings in rows
    ]


def _choices_in(cell: Any, where: str) -> tuple[list[str], list[str]]:
    """Returns a row's choices, and their own labels if they have any.

    The cell is a list of texts; or a list of objects, or an object of lists, with `text` and `label`, as in ARC; or an
    object that has each choice under its label.
    """
    value = read_cell(cell, where)
    labels: Any = []
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value, labels = value["text"], value.get("label") or []
    elif isinstance(value, dict):
        given = {label: choice for label, choice in value.items() if choice is not None}
        value, labels = list(given.values()), list(given)
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        value, labels = [item["text"] for item in value], [item.get("label") for item in value]
    if not isinstance(value, list) or len(value) < 2:
        raise TrainError(
            f'{where}: the choices are {str(cell)[:40]!r}; give a list of two or more, as in ["yes", "no"].'
        )
    choices = [text_of(choice, where, "choice") for choice in value]
    if not all(choice.strip() for choice in choices):
        raise TrainError(f"{where}: a choice is empty. Fill it in, or remove it.")
    has_labels = isinstance(labels, list) and len(labels) == len(choices) and None not in labels
    return choices, [label_name(label).casefold() for label in labels] if has_labels else []


def _readings(answer: Any, choices: list[str], labels: list[str], where: str) -> dict[str, int]:
    """Returns the choice that the answer names under each way of writing one that fits it. Raises if none does."""
    name = label_name(answer)
    numbers = [str(number) for number in range(len(choices))]
    texts = [label_name(choice) for choice in choices]
    if isinstance(answer, bool):
        options, name = {"text": [text.casefold() for text in texts]}, name.casefold()
    elif labels and name.casefold() in labels and isinstance(answer, str):
        options, name = {"label": labels}, name.casefold()
    elif isinstance(answer, str):
        letters = ascii_uppercase[: len(choices)]
        options = {
            "text": texts,
            "number": numbers,
            "letter": list(letters if name.isupper() else letters.lower()),
        }
    else:
        options = {"number": numbers, "label": labels}
    if readings := {way: names.index(name) for way, names in options.items() if name in names}:
        return readings
    shown = (
        repr(str(answer)[:40])
        if isinstance(answer, str)
        else "missing"
        if answer is None
        else str(answer)[:40]
    )
    raise TrainError(
        f"{where}: the answer is {shown}, which is none of its {len(choices)} choices. Give a number from 0 to "
        f"{len(choices) - 1}, a letter from A, or the choice's text."
    )


def _answer(readings: dict[str, int], usual: set[str], has_only_texts: bool, where: str) -> int:
    """Returns the one choice that is meant. In a format that also has numbers, a text is by default a choice's text."""
    for ways in (readings.keys(), readings.keys() & usual):
        if len(meant := {readings[way] for way in ways}) == 1:
            return meant.pop()
    if "text" not in readings or (has_only_texts and "number" in readings):
        raise TrainError(
            f"{where}: the answer could be a choice's text or label, or its number from 0. Write it as a letter."
        )
    return readings["text"]
