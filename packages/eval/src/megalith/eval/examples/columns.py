"""Compares the columns of two files: whether their inputs agree row by row, and whether any shows another order."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeGuard

from megalith.eval._common.cells import parse_cell, without_surrogates
from megalith.eval._common.errors import FormatError
from megalith.eval.files.chats import messages_in, prompt_texts
from megalith.eval.files.rows import SERIAL_ID, Row, RowReader

# So many rows, each with a text of at least this length, are looked for inside the other rows' prompts.
_ROWS_TO_SEARCH, _SHORTEST_SEARCHED = 5, 8
_SHARE_TOLD_APART = 0.9
# The start of a list of texts or objects that is written out in a cell. A prompt such as "[INST] ..." is not one.
_SPELT_LIST = re.compile(r"""\[\s*["'{\[]""")


class Table:
    """Holds all the rows of one file in memory."""

    def __init__(self, reader: RowReader, rows: list[Row]) -> None:
        self.reader, self.rows = reader, rows

    def column(self, key: str) -> list[str]:
        """Returns a field of every row as one text."""
        values = (row.record.get(key) for row in self.rows)
        return [
            value.strip() if _is_plain_text(value) else " ".join(_texts_in(value)).strip() for value in values
        ]

    @cached_property
    def input_key(self) -> str | None:
        """Returns the input field with the most different values, or None if none tells any rows apart."""
        keys = [key for key in self.reader.input_keys if len(self.rows) == 1 or self._varies(key)]
        if len(keys) > 1:
            return max(keys, key=lambda key: len(set(self.column(key))))
        return keys[0] if keys else None

    def _varies(self, key: str) -> bool:
        """Returns whether any two rows differ in a field."""
        return any(row.record.get(key) != self.rows[0].record.get(key) for row in self.rows)

    def has_unique_inputs(self) -> bool:
        """Returns whether the rows have inputs, and no two of them differ only in case or spacing."""
        inputs = self.column(self.input_key) if self.input_key else []
        return len({hash("".join(text.casefold().split())) for text in inputs}) == len(self.rows)

    def normalized(self, key: str) -> Iterator[list[str]]:
        """Yields the texts in a field of each row, in lower case and without white space."""
        for row in self.rows:
            texts = _texts_in(row.record.get(key))
            yield ["".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in texts]

    def where(self, position: int) -> str:
        """Returns the file's name and the place of the row at this position, for a message."""
        return self.reader.where(self.rows[position].place)


def _is_plain_text(cell: Any) -> TypeGuard[str]:
    return isinstance(cell, str) and not _SPELT_LIST.match(cell)


def _texts_in(cell: Any) -> list[str]:
    """Returns a cell's text. A list, such as one of words, gives one for each item, and a chat those of its prompt."""
    if _is_plain_text(cell):
        return [without_surrogates(cell, "")]
    try:
        return [without_surrogates(text, "") for text in _flatten(parse_cell(cell))]
    except (FormatError, RecursionError):
        return [cell] if isinstance(cell, str) else []


def _flatten(value: Any) -> list[str]:
    """Returns the texts in a value, however they are nested."""
    if isinstance(value, str):
        return [value]
    if messages := messages_in(value):
        return prompt_texts(messages)
    if isinstance(value, list | dict):
        return [
            text for item in (value.values() if isinstance(value, dict) else value) for text in _flatten(item)
        ]
    return [] if value is None else [str(value)]


def inputs_agree(references: Table, predictions: Table) -> bool:
    """Returns whether rows at the same position have the same input, though one file may have it inside a prompt."""
    if len(references.rows) != len(predictions.rows):
        return False
    own, other = references.input_key, predictions.input_key
    pairs = zip(references.rows, predictions.rows, strict=True)
    if own and other and all(a.record.get(own) == b.record.get(other) for a, b in pairs):
        return True
    return _is_built_from(predictions, references) or _is_built_from(references, predictions)


def _is_built_from(outer: Table, inner: Table) -> bool:
    """Returns whether each input of `outer` contains some fields of the row of `inner` at the same position.

    Those fields must tell nearly as many rows apart as the inputs do, since rows that share them could be swapped.
    """
    if outer.input_key is None:
        return False
    prompts = list(map("".join, outer.normalized(outer.input_key)))
    keys = {*inner.reader.other_keys, *inner.reader.input_keys} - {*inner.reader.id_keys}
    contained = []
    for key in keys:
        column = []
        for texts, prompt in zip(inner.normalized(key), prompts, strict=True):
            if not all(text in prompt for text in texts):
                break
            column.append("".join(texts))
        else:
            contained.append(column)
    return len(set(zip(*contained, strict=True))) >= _SHARE_TOLD_APART * len(set(prompts))


def misplaced_row(left: Sequence[str], right: Sequence[str]) -> int | None:
    """Returns the position of a row which shows that two columns have their values in different orders, or None.

    That is so if they have the same values, or if the texts of one stand inside the prompts of other rows.
    """
    first = next((row for row, (a, b) in enumerate(zip(left, right, strict=True)) if a != b), None)
    if first is None or Counter(left) == Counter(right):
        return first
    for texts, prompts in ((left, right), (right, left)):
        if not has_many_values(texts):  # The name of a category may stand in any prompt.
            continue
        moved = [row for row in range(first, len(texts)) if texts[row] not in prompts[row]]
        searched = [texts[row] for row in moved if len(texts[row]) >= _SHORTEST_SEARCHED][:_ROWS_TO_SEARCH]
        if searched and all(any(text in prompts[row] for row in moved) for text in searched):
            return moved[0]
    return None


def has_many_values(column: Sequence[str]) -> bool:
    """Returns whether a column has more than half as many different values as it has rows."""
    return 2 * len(set(column)) > len(column)


def serial_numbers(ids: Sequence[str]) -> list[int]:
    """Returns the numbers in ids that differ in nothing else, as q3, q1 and q7 do. Other ids give an empty list."""
    numbers, prefixes = [], set()
    for text in ids:
        if not (found := SERIAL_ID.fullmatch(text)):
            return []
        prefixes.add(found[1])
        numbers.append(int(found[2]))
    return numbers if len(prefixes) == 1 else []


def counts_rows(ids: Sequence[str]) -> bool:
    """Returns whether the ids count up by one, so that they say no more than the order of the rows does."""
    numbers = serial_numbers(ids)
    return bool(numbers) and all(number == numbers[0] + row for row, number in enumerate(numbers))
