"""Reads questions, their contexts and their answers from SQuAD's JSON, or from a table."""

from collections.abc import Iterator
from typing import Any

from megalith.indexed_data import column_names, read_squad
from megalith.train._common import usual_columns
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example, ExampleFile
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.tables import Row, open_table
from megalith.train.tasks.shared.cells import is_false, label_name, text_of
from megalith.train.tasks.spans.answers import answers_in

ROLES = ("question", "context", "answers")
"""The roles of the columns that the user may name."""

# The usual names of the columns, by role.
_INPUT_COLUMNS = {"question": ["question"], "context": ["context"], "id": ["id"]}
_ANSWER_COLUMNS = {
    "answers": list(usual_columns.ANSWERS),
    "start": ["answer_start"],
    "impossible": ["is_impossible"],
}


def open_questions(file: str, form: InputFormat, labelled: bool) -> ExampleFile:
    """Opens a file of questions, with their answers if it is `labelled`. They are read as they are asked for."""
    expected = [form.column(role, _INPUT_COLUMNS[role]) for role in ("question", "context")]
    if form.has_header and "paragraphs" in column_names(file, expected):
        examples = (_example(place, cells, labelled) for place, cells in _squad_rows(file, labelled))
        return ExampleFile(examples, description="SQuAD's JSON")
    usual = _INPUT_COLUMNS | _ANSWER_COLUMNS if labelled else _INPUT_COLUMNS
    table = open_table(file, form, usual, optional=["id", "start", "impossible"])
    names = {role: name for role, name in table.names.items() if role in ROLES}
    return ExampleFile((_example(place, cells, labelled) for place, cells in table.rows), names)


def _squad_rows(file: str, labelled: bool) -> Iterator[Row]:
    """Yields the place and the cells of each question in a SQuAD file."""
    for row in read_squad(file):
        place, cells = f"{file}, {row.place}", dict(zip((*ROLES, "id"), row.values, strict=True))
        if labelled and cells["answers"] is None:
            raise TrainError(
                f"{place}: it has no answers. Add them, as an empty list if the context has none."
            )
        yield place, cells


def _example(place: str, cells: dict[str, Any], labelled: bool) -> Example:
    """Returns a row's question and context, with its answers if the file is labelled."""
    question = text_of(cells["question"], place, "question")
    context = text_of(cells["context"], place, "context")
    if not labelled:
        return Example(place, (question, context), id=cells.get("id"))
    for role, text in (("question", question), ("context", context)):
        if not text.strip():
            raise TrainError(f"{place}: the {role} is empty. Fill it in, or remove the row.")
    is_impossible = label_name(cells.get("impossible")) and not is_false(cells["impossible"])
    answers = () if is_impossible else answers_in(cells["answers"], cells.get("start"), context, place)
    return Example(place, (question, context), answers, cells.get("id"))
