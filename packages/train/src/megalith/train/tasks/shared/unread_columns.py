"""Refuses a row whose meaning depends on a column that the task would not read."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from megalith.indexed_data import Column, read_cell
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.cells import contains, is_false, label_name, texts_in
from megalith.train.tasks.shared.columns import find_column, ignore_setting


class ColumnKind(NamedTuple):
    """A kind of column that changes what a row means, and is recognised by its name."""

    names: str
    """A regular expression for its names, in lower case and with underscores for spaces."""
    holds: str
    """What such a column holds, for the message."""
    fix: str
    """What to do if the column matters. `{name}` stands for its name."""
    only_when_false: bool = False
    """Whether the column matters only in the rows where it says no."""


_CHOICES = ColumnKind(
    r"(answer_)?choices|options|endings|mc[12]_targets|(option|choice|ending|sol|ans|answer|distractor)_?[0-9a-e]|op[a-e]",
    "the choices of a multiple-choice question",
    "Write the choices into the question, and the right one's text as its answer",
)
_LETTERED_CHOICES = _CHOICES._replace(names="[a-e]")
_WEIGHTS = ColumnKind(
    r"((sample|example|row|loss)_)?weight", "the row's weight", "Repeat or remove rows to weigh them"
)
_MEDIA = ColumnKind(r"(image|audio|video)s?", "something other than text", "Remove the rows that need it")


class UnreadColumns:
    """The columns of a table that a task does not read, although their names suggest that they matter.

    `keys` are all of the table's columns, `read` those that the task reads, and `ignored` those that the user has
    called irrelevant. `kinds` are the task's own, which add to choices, weights and media.
    """

    def __init__(
        self,
        keys: Sequence[str],
        kinds: Sequence[ColumnKind],
        *,
        read: Collection[str],
        ignored: Collection[str],
        is_training: bool,
    ) -> None:
        accounted_for = {*read, *(find_column([name], keys) for name in ignored)}
        others = [key for key in dict.fromkeys(keys) if key not in accounted_for]
        kinds = [*kinds, _CHOICES, _WEIGHTS, _MEDIA]
        if _has_lettered_choices(others):
            kinds.append(_LETTERED_CHOICES)
        self._kinds = {key: kind for key in others if (kind := _kind_of(key, kinds))}
        self._is_training = is_training
        self.columns = {f"unread {key}": Column([key], key, optional=True) for key in self._kinds}
        """The columns that `check` needs in each row, under keys that no role has."""

    def check(self, place: str, row: Mapping[str, Any], texts: Sequence[str]) -> None:
        """Raises if one of the columns has anything in this row that the example's `texts` do not have."""
        for key, kind in self._kinds.items():
            if _matters(kind, row[f"unread {key}"], place, texts):
                raise TrainError(
                    f"{place}: the column {key!r} seems to hold {kind.holds}, which would not reach the model. "
                    f"{kind.fix.format(name=key)}; or, if the column does not matter, add "
                    f"{ignore_setting(key, self._is_training)}."
                )


def _has_lettered_choices(keys: Sequence[str]) -> bool:
    letters = "".join(sorted(key for key in keys if len(key) == 1 and key.isalpha()))
    return letters in ("AB", "ABC", "ABCD", "ABCDE", "abcd", "abcde")


def _kind_of(key: str, kinds: Sequence[ColumnKind]) -> ColumnKind | None:
    name = "_".join(key.casefold().split())
    return next((kind for kind in kinds if re.fullmatch(kind.names, name)), None)


def _matters(kind: ColumnKind, cell: Any, place: str, texts: Sequence[str]) -> bool:
    """Returns whether an unread cell would change the row: a weight other than 1, a false flag, or new text."""
    if kind is _WEIGHTS:
        return label_name(cell) not in ("", "1")
    if kind.only_when_false:
        return is_false(cell)
    if kind.holds != _CHOICES.holds and label_name(cell).lstrip("-").isdecimal():
        return False  # It is an id or a class.
    parts = texts_in(read_cell(cell, place))
    return not all(any(contains(text, part) for text in texts) for part in parts)
