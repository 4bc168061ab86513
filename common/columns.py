"""Finds the wanted columns among the names that a table has."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .errors import FormatError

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
        """Returns whether the column is given by its number."""
        return bool(_NUMBER.fullmatch(self.names[0]))

    def find(self, keys: Sequence[str]) -> str | None:
        """Returns the name that this column has among a table's `keys`, or None if the table lacks it."""
        return next(iter(self._matches(keys)), None)

    def _matches(self, keys: Sequence[str]) -> list[str]:
        """Returns every key that could be this column. More than one means that the table is ambiguous."""
        for name in self.names:
            if found := keys_named(name, keys):
                return found
        is_within = self.is_numbered and -len(keys) <= int(self.names[0]) < len(keys)
        return [keys[int(self.names[0])]] if is_within else []


def normalize_name(name: str) -> str:
    """Returns a column's name in lower case and with underscores for spaces, which is how names are compared."""
    return "_".join(name.casefold().split())


def keys_named(name: str, keys: Sequence[str]) -> list[str]:
    """Returns the keys with exactly this name or, failing that, those that differ from it in case or spacing."""
    exact = [key for key in keys if key == name]
    return exact or [key for key in keys if normalize_name(key) == normalize_name(name)]


def has_all(columns: Iterable[Column], keys: Sequence[str]) -> bool:
    """Returns whether a table with these keys has all the columns that are not optional."""
    return all(column.optional or column._matches(keys) for column in columns)


def key_of(column: Column, keys: Sequence[str], where: str, noun: str = "column") -> str:
    """Returns the one key that is this column, and raises if there is none or more than one."""
    found = column._matches(keys)
    if len(found) > 1:
        raise FormatError(
            f"{where}: the {noun}s {found[0]!r} and {found[1]!r} could each be meant. Rename one."
        )
    if not found:
        listed = ", ".join(repr(key[:40]) for key in keys[:_NAMES_SHOWN]) or "none"
        raise FormatError(
            f"{where}: there is no {noun} {column.names[0]!r}. Give {column.option} one of its {noun}s: {listed}."
        )
    return found[0]


def with_inner_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the record with a further key `a.b` for each key `b` of the object that it has under `a`."""
    inner = {
        f"{key}.{name}": item
        for key, value in record.items()
        if isinstance(value, dict)
        for name, item in value.items()
    }
    return {**record, **inner}


def value_of(column: Column, record: Mapping[str, Any], where: str) -> Any:
    """Returns the column's value in a JSON object or a Parquet row. `where` names the row in an error."""
    if column.names[0] in record:
        return record[column.names[0]]
    flat = with_inner_keys(record)
    if column.optional and not column._matches(list(flat)):
        return None
    return flat[key_of(column, list(flat), where, "key")]
