"""Refuses a row whose meaning depends on a column that the job would not read."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from megalith.indexed_data import Column, read_cell
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.cells import contains, is_false, label_name, texts_in


class Meaning(NamedTuple):
    """A kind of column that changes what a row means."""

    names: str
    """A regular expression for its names, in lower case and with underscores for spaces."""
    holds: str
    fix: str
    """What to do if the column matters. `{name}` stands for its name."""
    only_when_false: bool = False


CHOICES = Meaning(
    r"(answer_)?choices|options|endings|mc[12]_targets|(option|choice|ending|sol|ans|answer|distractor)_?[0-9a-e]|op[a-e]",
    "the choices of a multiple-choice question",
    "Write the choices into the question, and the right one's text as its answer",
)
_LETTERED_CHOICES = CHOICES._replace(names="[a-e]")
_WEIGHTS = Meaning(
    r"((sample|example|row|loss)_)?weight", "the row's weight", "Repeat or remove rows to weigh them"
)
_MEDIA = Meaning(r"(image|audio|video)s?", "something other than text", "Remove the rows that need it")


class UnreadColumns:
    """The columns of a table that have one of these meanings, or one that holds for every job.

    `read` are the columns that the job reads, and `ignored` those that the user has called irrelevant. `option` is
    what the user writes to do so, with `{name}` for the column.
    """

    def __init__(
        self,
        keys: Sequence[str],
        meanings: Sequence[Meaning],
        read: Collection[str],
        ignored: Collection[str],
        option: str,
    ) -> None:
        known = {*read, *(Column([name], "").find(keys) for name in ignored)}
        plain = {key: "_".join(key.casefold().split()) for key in keys if key not in known}
        letters = "".join(sorted(key for key in plain if len(key) == 1 and key.isalpha()))
        are_lettered = letters in ("AB", "ABC", "ABCD", "ABCDE", "abcd", "abcde")
        meanings = [*meanings, CHOICES, _WEIGHTS, _MEDIA, *[_LETTERED_CHOICES] * are_lettered]
        self._meanings = {
            key: meaning
            for key in plain
            for meaning in reversed(meanings)
            if re.fullmatch(meaning.names, plain[key])
        }
        self._option = option
        self.columns = {f"unread {key}": Column([key], key, optional=True) for key in self._meanings}
        """To be read with the others, for `check`. No role has such a name."""

    def check(self, place: str, row: Mapping[str, Any], texts: Sequence[str]) -> None:
        """Raises if one of the columns has anything in this row that the example's `texts` do not have."""
        for key, meaning in self._meanings.items():
            cell = row[f"unread {key}"]
            if meaning is _WEIGHTS:
                matters = label_name(cell) not in ("", "1")
            elif meaning.only_when_false:
                matters = is_false(cell)
            elif meaning.holds != CHOICES.holds and label_name(cell).lstrip("-").isdecimal():
                matters = False  # It is an id or a class.
            else:
                matters = not all(
                    any(contains(text, part) for text in texts) for part in texts_in(read_cell(cell, place))
                )
            if matters:
                raise TrainError(
                    f"{place}: the column {key!r} seems to hold {meaning.holds}, which would not reach the model. "
                    f"{meaning.fix.format(name=key)}; or, if the column does not matter, add "
                    f"{self._option.format(name=key)}."
                )


def ignore_option(is_training: bool) -> str:
    return "`data.columns.ignore`=[{name}]" if is_training else "--column ignore={name}"
