"""Finds a table's columns by name, and words the settings that name them."""

from collections.abc import Sequence

from megalith.indexed_data import Column


def find_column(names: Sequence[str], keys: Sequence[str]) -> str | None:
    """Returns the table's own spelling, among its `keys`, of the first of these names that it has."""
    return Column(names, "").find(keys)


def is_column_number(name: str) -> bool:
    """Returns whether this names a column by its position, such as 0 or -1."""
    return Column([name], "").is_numbered


def column_setting(role: str, name: str, is_training: bool) -> str:
    """Returns what the user writes to give a column a role: a setting in a run, and otherwise an option."""
    return f"`data.columns.{role}`={name}" if is_training else f"--column {role}={name}"


def ignore_setting(name: str, is_training: bool) -> str:
    """Returns what the user writes to say that a column does not matter."""
    return column_setting("ignore", f"[{name}]" if is_training else name, is_training)
