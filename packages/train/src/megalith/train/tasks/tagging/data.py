"""Reads sentences and their words' tags from CoNLL files, tables, or NeMo's two parallel files."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from megalith.indexed_data import (
    column_names,
    is_conll,
    read_cell,
    read_conll,
    read_lines,
    stream_pairs,
    table_format,
)
from megalith.train._common import usual_columns
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example, ExampleFile
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.tables import open_table, stored_class_names
from megalith.train.tasks.shared.cells import label_name
from megalith.train.tasks.shared.columns import is_column_number

_USUAL_COLUMNS = {"tokens": usual_columns.TOKENS, "tags": usual_columns.TAGS}
_UNSPACED_SCRIPTS = r"\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_PUNCTUATION = r"!-/:-@\[-`{-~\xa1\xab\xbb\xbf\u2010-\u2027\u3001-\u3011\uff01-\uff0f\uff1a-\uff1f"
# A punctuation mark, or a character of a script without spaces, is a word by itself.
_WORD = re.compile(rf"[^\s{_PUNCTUATION}{_UNSPACED_SCRIPTS}]+|\S")

_Sentence = tuple[str, Sequence[Any]]
"""A sentence's place in its file, and then its list of words followed by any list of tags."""


def open_tagged_file(
    file: str, targets: str | None, form: InputFormat, *, labelled: bool, is_tag: Callable[[str], bool]
) -> ExampleFile:
    """Opens a file in whichever form it has. `is_tag` helps to tell CoNLL from lines of text, when it is unlabelled."""
    roles = ["tokens", "tags"] if labelled else ["tokens"]
    if targets:
        lines = enumerate(stream_pairs(file, targets), 1)
        sentences = ((f"{file}, line {number}", [side.split() for side in pair]) for number, pair in lines)
        description = f"a sentence on each line, with its tags in {targets}"
        return ExampleFile(_examples(sentences, labelled), description=description)
    if _is_table(file, form, roles):
        return _open_table(file, form, roles, labelled)
    if labelled or table_format(file) or form.columns or is_conll(file, is_tag):
        rows = read_conll(file, [_conll_column(file, form, role) for role in roles])
        examples = _examples(((f"{file}, {row.place}", row.values) for row in rows), labelled)
        return ExampleFile(examples, dict(form.columns), "CoNLL")
    return ExampleFile(untagged_examples(read_lines(file)), description="lines")


def untagged_examples(inputs: Sequence[str | Sequence[str]]) -> list[Example]:
    """Returns an example for each list of words or text. A text is split into words, and is kept as the `id`."""
    return [
        Example(f"input {number}", tuple(_WORD.findall(given)), id=given)
        if isinstance(given, str)
        else Example(f"input {number}", tuple(given))
        for number, given in enumerate(inputs, 1)
    ]


def _is_table(file: str, form: InputFormat, roles: Sequence[str]) -> bool:
    """Returns whether the file has a sentence in each row. A TSV file may also be CoNLL, with a word in each."""
    if table_format(file) != "tsv":
        return table_format(file) is not None
    columns = [form.column(role, _USUAL_COLUMNS[role]) for role in roles]
    if form.header is not None or any(column.is_numbered for column in columns):
        return bool(form.header)
    keys = column_names(file, columns)
    return all(column.find(keys) for column in columns)


def _open_table(file: str, form: InputFormat, roles: Sequence[str], labelled: bool) -> ExampleFile:
    """Opens a table whose rows have a list of words and, if it is labelled, a list of their tags."""
    table = open_table(file, form, {role: _USUAL_COLUMNS[role] for role in roles})
    if not labelled:
        inputs = [_words_or_text(cells["tokens"], place) for place, cells in table.rows]
        return ExampleFile(untagged_examples(inputs), table.names)
    sentences = ((place, [_list_in(cell, place) for cell in cells.values()]) for place, cells in table.rows)
    class_names = stored_class_names(file, table.names.get("tags"))
    return ExampleFile(_examples(sentences, labelled, class_names), table.names)


def _conll_column(file: str, form: InputFormat, role: str) -> int | None:
    """Returns the number that the user, or else training, gave a role's column. None is the usual column."""
    name = form.columns.get(role)
    if name is None:
        trained = form.trained_columns.get(role, "")
        return int(trained) if is_column_number(trained) else None
    if not is_column_number(name):
        raise TrainError(
            f"{file} is read as CoNLL, whose columns have no names. Give {form.column_option(role)} a number, from 0."
        )
    return int(name)


def _words_or_text(cell: Any, place: str) -> str | list[str]:
    value = read_cell(cell, place)
    return [str(word) for word in value] if isinstance(value, list) else str(cell or "")


def _list_in(cell: Any, place: str) -> list[Any]:
    """Returns the entries of a list, of a text that spells a flat list, or of a text with spaces between them."""
    if isinstance(cell, list):
        return cell
    value = read_cell(cell, place)
    if isinstance(value, list) and not any(isinstance(entry, list | dict) for entry in value):
        return value
    return [] if cell is None else str(cell).split()


def _examples(
    sentences: Iterable[_Sentence], labelled: bool, class_names: Mapping[str, str] = {}
) -> Iterable[Example]:
    """Yields each sentence's example. An empty one has nothing to learn, but still needs its prediction."""
    for place, (words, *tags) in sentences:
        texts = tuple("" if word is None else str(word) for word in words)
        label = _tags_of(place, texts, tags[0]) if tags else None
        if texts or not labelled:
            yield Example(place, texts, label, class_names=class_names)


def _tags_of(place: str, words: Sequence[str], cells: Sequence[Any]) -> tuple[str, ...]:
    """Returns a sentence's tags as names, and raises unless each word has one."""
    if len(words) != len(cells):
        raise TrainError(
            f"{place}: there are {len(words):,} words and {len(cells):,} tags. Give each word one tag."
        )
    tags = tuple(map(label_name, cells))
    if "" in tags:
        raise TrainError(f"{place}: the tag of the word {words[tags.index('')]!r} is empty. Fill it in.")
    return tags
