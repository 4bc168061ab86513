"""Finds the wanted columns among a table's own names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megalith.indexed_data.errors import DataError

_NAMES_SHOWN = 10
_NUMBER = re.compile(r"-?[0-9]{1,6}")


@dataclass(frozen=True)
class Column:
    """A column of a table, or a key of its JSON objects.

    The first of `names` that the file has is taken, in another case if need be. `a.b` reaches into the objects
    of a column `a`. A number that is no column's name counts the columns from 0, or from -1 backwards.
    `option` is the setting by which a user names another. A JSON row may lack an `optional` key, and then gives None.
    """

    names: Sequence[str]
    option: str
    optional: bool = False

    @property
    def is_numbered(self) -> bool:
        return bool(_NUMBER.fullmatch(self.names[0]))

    def find(self, keys: Sequence[str]) -> str | None:
        """Which of a table's `column_names` this is, if any."""
        return next(iter(self._matches(keys)), None)

    def _matches(self, keys: Sequence[str]) -> list[str]:
        for name in self.names:
            exact = [key for key in keys if key == name]
            if found := exact or [key for key in keys if _plain(key) == _plain(name)]:
                return found
        is_within = self.is_numbered and -len(keys) <= int(self.names[0]) < len(keys)
        return [keys[int(self.names[0])]] if is_within else []


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())


def has_all(columns: Iterable[Column], keys: Sequence[str]) -> bool:
    return all(column.optional or column._matches(keys) for column in columns)


def key_of(column: Column, keys: Sequence[str], where: str, noun: str = "column") -> str:
    found = column._matches(keys)
    if len(found) > 1:
        raise DataError(
            f"{where}: the {noun}s {found[0]!r} and {found[1]!r} could each be meant. Rename one."
        )
    if not found:
        listed = ", ".join(repr(key[:40]) for key in keys[:_NAMES_SHOWN]) or "none"
        raise DataError(
            f"{where}: there is no {noun} {column.names[0]!r}. Give {column.option} one of its {noun}s: {listed}."
        )
    return found[0]


def value_of(column: Column, record: Mapping[str, Any], where: str) -> Any:
    if column.names[0] in record:
        return record[column.names[0]]
    inner = {
        f"{key}.{name}": item
        for key, value in record.items()
        if isinstance(value, dict)
        for name, item in value.items()
    }
    flat = {**record, **inner}
    if column.optional and not column._matches(list(flat)):
        return None
    return flat[key_of(column, list(flat), where, "key")]
