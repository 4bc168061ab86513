"""Reads a table's cells by their roles, such as `text` and `label`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from megalith.indexed_data import Column, class_names, column_names, read_table
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.shared.cells import texts_in
from megalith.train.tasks.shared.columns import is_column_number
from megalith.train.tasks.shared.unread_columns import ColumnKind, UnreadColumns

Row = tuple[str, dict[str, Any]]
"""A row's place in its file, for error messages, and its cells by role."""


class Table(NamedTuple):
    """A table whose columns have been found."""

    names: dict[str, str]
    """The table's own name for each column that is read, by its role."""
    rows: Iterator[Row]


def open_table(
    file: str,
    form: InputFormat,
    usual: Mapping[str, Sequence[str]],
    *,
    optional: Collection[str] = (),
    unread_kinds: Sequence[ColumnKind] = (),
) -> Table:
    """Finds a column for each role in `usual`, which gives the roles' usual names. Rows are read as they are asked for.

    A row may lack an `optional` role, and so may the whole table, unless the user names it or training had it. A row
    is refused if it has something of its own in another column that is of one of the `unread_kinds`.
    """
    expected = {*form.columns, *form.trained_columns}
    needed = [role for role in usual if role not in optional or role in expected]
    if not form.has_header:
        return _open_headerless(file, form, needed, unread_kinds)

    columns = {role: form.column(role, names) for role, names in usual.items()}
    keys = column_names(file, [columns[role] for role in needed], every_row=True)
    not_ignored = [key for key in keys if key not in form.ignored]
    found = {
        role: key
        for role, column in columns.items()
        if (key := column.find(keys if role in expected else not_ignored)) is not None
    }
    if not found.keys() >= set(needed) and (numbered := _by_trained_numbers(form, usual)):
        return open_table(file, numbered, usual, optional=optional, unread_kinds=unread_kinds)

    # A needed column that was not found stays in, so that reading the first row raises and lists the table's own.
    wanted = {role: column for role, column in columns.items() if role in found or role in needed}
    for role, key in found.items():
        names = (
            [key] if form.ignored else wanted[role].names
        )  # An earlier of its names may be an ignored column's.
        wanted[role] = replace(wanted[role], names=names, optional=role in optional)
    unread = UnreadColumns(
        keys, unread_kinds, read=found.values(), ignored=form.ignored, is_training=form.is_training
    )
    chosen = {role: form.columns.get(role, key) for role, key in found.items()}
    return Table(chosen, _read_rows(file, wanted, unread, has_header=True))


def stored_class_names(file: str, column: str | None) -> dict[str, str]:
    """Returns the names that a Parquet file has for the class numbers in that column, by the number's text."""
    names = class_names(file, Column([column], "")) if column else []
    return {str(number): name for number, name in enumerate(names)}


def _by_trained_numbers(form: InputFormat, roles: Collection[str]) -> InputFormat | None:
    """Returns the format that reads columns as training did, if that gave numbers and --header is left open."""
    if form.trained is None or form.header is not None:
        return None
    columns = {role: name for role, name in form.trained.columns.items() if role in roles} | dict(
        form.columns
    )
    if not any(map(is_column_number, columns.values())):
        return None
    return replace(form, columns=columns, header=form.trained.has_header)


def _open_headerless(
    file: str, form: InputFormat, roles: Sequence[str], unread_kinds: Sequence[ColumnKind]
) -> Table:
    """Takes the roles in their order from the row's start, and the last of several from its end."""
    positions = [*map(str, range(len(roles) - 1)), "-1" if len(roles) > 1 else "0"]
    names = {role: form.columns.get(role, position) for role, position in zip(roles, positions, strict=True)}
    columns = {role: Column([name], form.column_option(role)) for role, name in names.items()}
    # A column between the first and the last is most likely a second text, unless the user chose the first.
    checks_middle = unread_kinds and len(roles) == 2 and roles[0] not in form.columns
    unread = UnreadColumns(
        ["1"] if checks_middle else [],
        [kind._replace(names="1") for kind in unread_kinds],
        read=names.values(),
        ignored=form.ignored,
        is_training=form.is_training,
    )
    return Table(names, _read_rows(file, columns, unread, has_header=False))


def _read_rows(
    file: str, columns: Mapping[str, Column], unread: UnreadColumns, *, has_header: bool
) -> Iterator[Row]:
    """Yields each row's place and its cells by role, after checking that no unread column changes its meaning."""
    all_columns = {**columns, **unread.columns}
    for row in read_table(file, list(all_columns.values()), header=has_header):
        place, cells = f"{file}, {row.place}", dict(zip(all_columns, row.values, strict=True))
        if unread.columns:
            read_cells = {role: cells[role] for role in columns}
            unread.check(place, cells, list(texts_in(read_cells)))
            cells = read_cells
        yield place, cells
