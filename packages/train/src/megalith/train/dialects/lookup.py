"""Answers `explain` and `migrate` from the option table, and writes the page that lists every option."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megalith.train.config.fields import native_fields
from megalith.train.dialects.command_line import DIALECTS
from megalith.train.dialects.native import to_short_yaml
from megalith.train.dialects.option import Dialect, Option
from megalith.train.dialects.settings import load_settings
from megalith.train.errors import TrainError, nearest

_PAGE_HEAD = """\
# Options

Every native field, NeMo key and Megatron flag. `megalith explain KEY` prints the same for one of them, and
`megalith explain --all` prints this page. From any dialect, a native field is set as `megalith.<field>=value`.

## Native fields

| Field | Default | Meaning | NeMo | Megatron |
|---|---|---|---|---|"""


def migrate(arguments: Sequence[str | Path]) -> str:
    """Returns the same run as native YAML, without the fields that are at their defaults."""
    return to_short_yaml(load_settings(arguments).config)


def explain(key: str) -> str:
    """Describes what a native field, a NeMo key or a Megatron flag does here. The end of a dotted key is enough."""
    key = key.partition("=")[0].lstrip("+").removeprefix("megalith.")
    flag = "--" + key.lstrip("-").replace("_", "-")

    def is_meant(name: str) -> bool:
        return name == flag or f".{key}." in f".{name}."

    options = [option for option in _rows() if is_meant(option.key)]
    if not options:  # A key inside a subtree that one row covers.
        options = list(dict.fromkeys(option for dialect in DIALECTS if (option := dialect.find(key))))
    covered = {field for option in options for field in option.fields}
    fields = [
        field for field in native_fields() if is_meant(field) and (field == key or field not in covered)
    ]
    if not options and not fields:
        near = nearest(key, {*native_fields(), *(option.key for option in _rows())}, count=5)
        hint = f" Did you mean {', '.join(near)}?" if near else ""
        raise TrainError(f"no option is called {key}.{hint} `megalith explain --all` lists them.")
    return "\n\n".join(
        [*map(_explain_option, options), *(f"{f}  (native)\n{_explain_field(f)}" for f in fields)]
    )


def options_page() -> str:
    """Returns the text of docs/options.md, which lists every field, key and flag."""
    lines = [_PAGE_HEAD]
    for field in native_fields():
        keys = [f"`{key}`" for key in _spellings(field)]
        nemo, flags = (
            ", ".join(key for key in keys if key.startswith("`--") == is_flag) for is_flag in (False, True)
        )
        lines.append(_table_row(f"`{field}`", _default(field), _meaning(field), nemo, flags))
    lines += ["", "## Defaults that differ by dialect", "", "| Dialect | Assumes |", "|---|---|"]
    for dialect in DIALECTS:
        lines.append(
            _table_row(dialect.title, ", ".join(f"`{f}={_show(v)}`" for f, v in dialect.defaults.items()))
        )
    for title, is_flag in (("NeMo keys", False), ("Megatron flags", True)):
        lines += ["", f"## {title}", "", "| Key | Fate | Native field | Notes |", "|---|---|---|---|"]
        for option in sorted(_rows(), key=lambda option: option.key):
            if option.key.startswith("--") == is_flag:
                fields = ", ".join(f"`{field}`" for field in option.fields)
                lines.append(_table_row(f"`{option.key}`", _fate(option), fields, option.note))
    return "\n".join(lines) + "\n"


@functools.cache
def _rows() -> dict[Option, list[Dialect]]:
    """Returns each distinct row, with the dialects that have it."""
    rows: dict[Option, list[Dialect]] = {}
    first: dict[Option, Option] = {}
    for dialect in DIALECTS:
        for option in dialect.options:
            same = first.setdefault(replace(option, rule=None), option)
            rows.setdefault(same, []).append(dialect)
    return rows


def _explain_option(option: Option) -> str:
    """Returns the text that `explain` prints for a NeMo key or a Megatron flag."""
    dialects = _rows()[option]
    lines = [f"{option.key}  ({', '.join(dialect.title for dialect in dialects)})"]
    lines.append(f"  Fate: {_fate(option)}. {option.note}".rstrip())
    for field in option.fields:
        lines += [f"  Native field: {field}", _explain_field(field, dialects, option.key)]
    return "\n".join(lines)


def _explain_field(field: str, dialects: Sequence[Dialect] = (), skip: str = "") -> str:
    """Returns a native field's meaning, its defaults, and the keys other than `skip` that set it."""
    assumed = [f"{_show(d.defaults[field])} in {d.title}" for d in dialects if field in d.defaults]
    lines = [_meaning(field), f"Default: {'; '.join([_default(field), *assumed])}"]
    if others := [key for key in _spellings(field) if key != skip]:
        lines.append(f"Also set by: {', '.join(others)}")
    return "\n".join(f"    {line}" for line in lines)


@functools.cache
def _spellings(field: str) -> list[str]:
    """Returns the keys and flags that set a native field."""
    return list(dict.fromkeys(option.key for option in _rows() if field in option.fields))


def _fate(option: Option) -> str:
    """Returns what becomes of an option, with the values that are accepted if it is otherwise refused."""
    if option.fate == "refused" and option.harmless:
        return f"refused unless {' or '.join(map(_show, option.harmless))}"
    return option.fate


def _meaning(field: str) -> str:
    return " ".join((native_fields()[field].description or "").split())


def _default(field: str) -> str:
    info = native_fields()[field]
    return "required" if info.is_required() or field == "model.family" else _show(info.default)


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _table_row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|").replace("<", r"\<") for cell in cells) + " |"
