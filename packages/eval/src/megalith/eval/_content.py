"""Tells how much a row holds, since a spreadsheet saves rows that are no examples."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

from megalith.eval._fields import Place, is_id_name

_NUMBER = re.compile(r"[-+]?\d[\d.,]*%?")
_SERIAL = re.compile(r"[^\W\d]+[-_ ]?\d+")


class Content(IntEnum):
    """What a row holds, by how strongly that marks it as an example."""

    NOTHING = 0  # A table's row of empty cells.
    LEFTOVER = 1  # Only a row number, or whatever else was filled down a column.
    LINE = 2  # A blank line of a text file.
    NUMERIC_ID = 3  # Only an id, which could have been filled down too.
    SERIAL_ID = 4  # Likewise, but such as q17.
    FULL = 5  # A prediction, a label, an input or any other id.


def table_rows(
    rows: Sequence[tuple[Place, Any]], others: Sequence[str], ids: Sequence[str], inputs: Sequence[str]
) -> Iterator[tuple[Place, Any, Content]]:
    """Leaves out the rows that are surely no examples. `others` are the columns beside predictions and labels."""
    has_text = [
        any(not isinstance(cell, str) or cell.strip() for key, cell in record.items() if key not in others)
        for _, record in rows
    ]
    examples = [record for (_, record), is_example in zip(rows, has_text, strict=True) if is_example]
    always_filled = [key for key in others if examples and all(record[key].strip() for record in examples)]
    naming = [
        key
        for key in (*ids, *inputs)
        if 2 * sum(bool(record[key].strip()) for record in examples) > len(examples)
    ]
    uses = {key: Counter(record[key].strip() for _, record in rows) for key in others}

    for (place, record), is_example in zip(rows, has_text, strict=True):
        filled = {} if is_example else {key: cell for key in others if (cell := record[key].strip())}
        own = {key for key, cell in filled.items() if uses[key][cell] == 1 and not _NUMBER.fullmatch(cell)}
        serials = {key for key in own if key in ids and _SERIAL.fullmatch(filled[key])}
        if is_example or own - serials or not filled.keys().isdisjoint(inputs):
            yield place, record, Content.FULL
        elif serials:
            yield place, record, Content.SERIAL_ID
        elif not filled:
            if not (naming or always_filled):
                yield place, record, Content.NOTHING
        elif all(key in filled for key in naming):
            yield place, record, Content.NUMERIC_ID if any(map(is_id_name, filled)) else Content.LEFTOVER
