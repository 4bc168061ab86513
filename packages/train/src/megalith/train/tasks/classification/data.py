"""Reads tables of texts, or pairs of texts, with a class, several labels or a number for each."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from megalith.eval import are_indicators, indicator, names_a_class, split_labels
from megalith.indexed_data import Column, column_names, read_cell, read_table, table_format
from megalith.train._common import usual_columns
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example, ExampleFile
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.tables import Table, open_table, stored_class_names
from megalith.train.tasks.shared.cells import label_name, text_of
from megalith.train.tasks.shared.columns import column_setting, find_column, ignore_setting
from megalith.train.tasks.shared.unread_columns import ColumnKind

# The names of columns that are likely to hold a text which the label depends on.
_SECOND_TEXT = (
    r"text_pair|text_?[b12]|sentence_?[12ab]|question_?[12]?|#2_string|premise|hypothesis|context|passage|query|claim"
    r"|evidence|aspect|target"
)
# So many rows decide whether a file's lists name classes, or have a 0 or a 1 for each class.
_DECIDING_ROWS = 1000


def open_classified_table(file: str, form: InputFormat, labelled: bool) -> ExampleFile:
    """Finds a table's texts and, if it is `labelled`, its labels. Rows are read as they are asked for."""
    usual = _usual_text_columns(file, form)
    if labelled:
        usual["label"] = usual_columns.LABEL
    setting = column_setting("text_pair", "{name}", form.is_training)
    fix = f"Read it as the second text with {setting}, or join it to a text that is read"
    if labelled and not form.has_header:
        fix += f"; if it holds the labels, add {column_setting('label', '{name}', form.is_training)}"
    second_text = ColumnKind(_SECOND_TEXT, "a text that the label depends on", fix)
    table = open_table(file, form, usual, optional=["text_pair"], unread_kinds=[second_text])
    return ExampleFile(_read_examples(file, table, form), table.names)


def _usual_text_columns(file: str, form: InputFormat) -> dict[str, Sequence[str]]:
    """Returns the column names to try for the text and, unless the model takes single texts, for its pair."""
    usual: dict[str, Sequence[str]] = {"text": usual_columns.TEXT, "text_pair": usual_columns.TEXT_PAIR}
    if "text" in form.columns:  # Then the table is not GLUE's, and its names are not guessed.
        usual["text_pair"] = ["text_pair"]
    elif form.has_header and _is_qnli(file):
        usual = {"text": ["question"], "text_pair": ["sentence"]}
    if form.trained and "text_pair" not in {*form.trained.columns, *form.columns}:
        del usual["text_pair"]
    return usual


def _is_qnli(file: str) -> bool:
    """Returns whether the table has the columns of GLUE's QNLI, where `sentence` is the second text."""
    keys = column_names(file, [Column(usual_columns.TEXT, "")]) if table_format(file) else []
    has_question, has_sentence, has_text = (
        find_column([name], keys) for name in ("question", "sentence", "text")
    )
    return bool(has_question and has_sentence and not has_text)


def _read_examples(file: str, table: Table, form: InputFormat) -> Iterator[Example]:
    """Yields an example for each row. The first rows decide whether lists of labels are 0/1 indicators."""
    label_column = table.names.get("label")
    class_names = _class_names(file, label_column, form) if label_column else {}
    has_rows = has_text = False
    first_rows = list(islice(table.rows, _DECIDING_ROWS if label_column else 0))
    first_labels = [read_cell(cells["label"], place) for place, cells in first_rows]
    width = 0
    if all(isinstance(value, list) for value in first_labels) and are_indicators(first_labels):
        width = len(first_labels[0])
        class_names = {str(number): str(number) for number in range(width)}
    for place, cells in chain(first_rows, table.rows):
        texts = tuple(text_of(cells[role], place, role) for role in ("text", "text_pair") if role in cells)
        has_rows, has_text = True, has_text or any(map(str.strip, texts))
        label = _label_in(cells["label"], place, form, width) if "label" in cells else None
        yield Example(place, texts, label, None, class_names)
    if label_column and has_rows and not has_text:
        raise TrainError(f"{file}: every text is empty. Give {form.column_option('text')} another column.")


def _label_in(cell: Any, place: str, form: InputFormat, width: int) -> str | tuple[str, ...]:
    """Returns a row's one label or, if its cell is a list of any other length or is to be split, all its labels.

    `width` is the number of classes if each cell has a 0 or a 1 for each class, and otherwise 0.
    """
    value = read_cell(cell, place)
    if width:
        if not isinstance(value, list) or len(value) != width or None in map(indicator, value):
            raise TrainError(
                f"{place}: the labels are {str(value)[:40]}, but earlier rows have a 0 or a 1 for each of {width} "
                "classes. Correct the row."
            )
        return tuple(str(number) for number, entry in enumerate(value) if indicator(entry))
    entries = value if isinstance(value, list) else [value]
    if any(isinstance(entry, list | dict) for entry in entries):
        raise TrainError(f"{place}: the label is {str(value)[:40]}. Give one label, or a list of labels.")
    if form.label_separator and not isinstance(value, list):
        text = value if isinstance(value, str) else label_name(value)
        return tuple(dict.fromkeys(map(label_name, split_labels(text, form.label_separator))))
    labels = tuple(dict.fromkeys(map(label_name, entries)))
    if "" in labels:
        raise TrainError(
            f"{place}: the label is empty. Fill it in, or remove the row; if rows may have any number of labels, "
            "write [] for none."
        )
    return labels[0] if len(entries) == 1 and not form.label_separator else labels


def _class_names(file: str, label_column: str, form: InputFormat) -> dict[str, str]:
    """Returns the names of numbered classes: those in a Parquet file's schema, or in a column beside the label."""
    names = stored_class_names(file, label_column)
    if names or not form.has_header or label_column.casefold() != "label":
        return names
    numbers, texts = Column([label_column], ""), Column(usual_columns.LABEL_NAME, "", optional=True)
    name_column = texts.find(column_names(file, [numbers], every_row=True))
    if not name_column or name_column in form.ignored:
        return {}
    for row in read_table(file, [numbers, texts]):
        number, name = map(label_name, row.values)
        if not number.lstrip("-").isdecimal():
            return {}
        if names_a_class(number, name) and names.setdefault(number, name) != name:
            raise TrainError(
                f"{file}, {row.place}: {name_column!r} calls the class {number} {name[:60]!r}, but an earlier row "
                f"calls it {names[number][:60]!r}. Correct one, or add {ignore_setting(name_column, form.is_training)}."
            )
    return dict(sorted(names.items(), key=lambda entry: int(entry[0])))
