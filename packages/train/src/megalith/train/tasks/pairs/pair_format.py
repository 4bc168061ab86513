"""Reads a table's columns, or the lines of two files, as sources and targets."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from typing import Any, Literal, Self

from megalith.indexed_data import (
    Column,
    class_names,
    column_names,
    read_table,
    stream_inputs,
    stream_pairs,
    table_format,
)
from megalith.train._common import usual_columns
from megalith.train.errors import TrainError
from megalith.train.tasks.pairs.settings import PairData
from megalith.train.tasks.shared.cells import label_name, text_of
from megalith.train.tasks.shared.unread_columns import ColumnKind, UnreadColumns

Side = Literal["source", "target"]

_FORMAT_VERSION = 1
_IDENTITY_KEY = "pair_reading"
_USUAL_COLUMNS = {"source": usual_columns.SOURCE, "target": usual_columns.TARGET}
_HEADERLESS_COLUMNS = {"source": ("0",), "target": ("-1",)}
_MORE_SOURCE = ColumnKind(
    "prefix|instruction|question|context|passage|system|history",
    "a part of the source",
    "Build the source from its columns with `data.source_template`",
)
# This matches a doubled brace, which stands for one; or a column in braces, perhaps with the decimals to round it to.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+?)(?::\.([0-9])f)?\}")


@dataclass(frozen=True)
class PairFormat:
    """The fields of `PairData` that say how files are read. The model stores them, for `test` and `predict`."""

    source: str | None = None
    target: str | None = None
    header: bool | None = None
    source_template: str | None = None
    target_template: str | None = None
    target_names: list[str] | None = None
    ignore: list[str] | None = None
    is_training: bool = True
    """Whether error messages name a run's settings, and not a command's options."""

    @classmethod
    def of(cls, data: PairData) -> Self:
        """Returns the format that a run's settings give."""
        return cls(
            source=data.columns.source,
            target=data.columns.target,
            header=data.header,
            source_template=data.source_template,
            target_template=data.target_template,
            target_names=data.target_names,
            ignore=data.columns.ignore,
        )

    def as_identity(self) -> dict[str, str]:
        """Returns the entry of `Task.identity` that stores the format. The default format needs none."""
        if self == PairFormat():
            return {}
        return {_IDENTITY_KEY: json.dumps({"version": _FORMAT_VERSION, **asdict(self), "is_training": False})}

    @classmethod
    def like_training(cls, identity: Mapping[str, str | None], file: str) -> Self:
        """Returns the format in which a model with that `Task.identity` reads a file.

        It is training's, unless the file is no table, or lacks training's columns and has the usual one for sources.
        """
        stored = identity.get(_IDENTITY_KEY)
        if stored is None or not table_format(file):
            return cls(is_training=False)
        values = json.loads(stored)
        if values.pop("version") > _FORMAT_VERSION:
            raise TrainError("a later release of Megalith trained this model; upgrade to read it.")
        trained = cls(**values)
        usual = cls(ignore=trained.ignore, is_training=False)
        return usual if not trained.has_sources(file) and usual.has_sources(file) else trained

    def with_options(self, columns: Mapping[str, str], header: bool | None = None) -> Self:
        """Returns the format with whatever --column and --header replace."""
        changes: dict[str, Any] = {} if header is None else {"header": header}
        for side in ("source", "target"):
            if name := columns.get(side):
                changes |= {side: name, f"{side}_template": None}
        if ignored := columns.get("ignore"):
            changes["ignore"] = [*(self.ignore or ()), *ignored.split(",")]
        return replace(self, **changes)

    def has_sources(self, file: str) -> bool:
        """Returns whether the table has the source's columns by name. Numbers do not count: any table has them."""
        columns = self._columns("source")
        keys = column_names(file, columns)
        return all(not column.is_numbered and column.find(keys) is not None for column in columns)

    def read_pairs(self, source_file: str, target_file: str | None) -> Iterator[Sequence[str]]:
        """Yields each source with its target. With no target file, the source file is a table of both."""
        if target_file is None or (target_file == source_file and table_format(source_file)):
            yield from self.read_table(source_file, ["source", "target"])
            return
        if table_format(source_file) or table_format(target_file):
            pairs = self._read_side_by_side(source_file, target_file)
        else:
            pairs = stream_pairs(source_file, target_file)
        for number, (source, target) in enumerate(pairs, 1):
            yield source, self._as_word(target, self.target_names, f"{target_file}, row {number}")

    def read_table(self, file: str, sides: Sequence[Side]) -> Iterator[list[str]]:
        """Yields the text of each of those sides, for each row."""
        columns = [column for side in sides for column in self._columns(side)]
        has_header = not all(column.is_numbered for column in columns) if self.header is None else self.header
        # Whoever writes a template has chosen among the columns, so then the others are not checked.
        keys = column_names(file, columns, every_row=True) if has_header and not self.source_template else []
        unread = UnreadColumns(
            keys,
            [_MORE_SOURCE],
            read=[key for column in columns if (key := column.find(keys))],
            ignored=self.ignore or (),
            is_training=self.is_training,
        )
        words = self.target_names
        if "target" in sides and not (words or self.target_template):
            words = class_names(file, columns[-1])
        for row in read_table(file, [*columns, *unread.columns.values()], header=has_header):
            place, cells, texts = f"{file}, {row.place}", iter(row.values), []
            for side in sides:
                template = self._template(side)
                text = _fill(template, cells, place) if template else text_of(next(cells), place, side)
                texts.append(self._as_word(text, words, place) if side == "target" else text)
            unread.check(place, dict(zip(unread.columns, cells, strict=True)), texts)
            yield texts

    def _read_side_by_side(self, source_file: str, target_file: str) -> Iterator[tuple[str, str]]:
        """Yields the rows of two files, of which one at least is a table. Raises if they differ in length."""
        sources = stream_inputs(source_file, self._columns("source")[0])
        targets = stream_inputs(target_file, self._columns("target")[0])
        source_count = target_count = 0
        for source, target in zip_longest(sources, targets):
            source_count += source is not None
            target_count += target is not None
            if source_count == target_count:
                yield source, target
        if source_count != target_count:
            raise TrainError(
                f"{source_file} has {source_count:,} rows and {target_file} has {target_count:,}. Give each source "
                "one target, best in one table."
            )

    def _template(self, side: Side) -> str | None:
        return self.source_template if side == "source" else self.target_template

    def _columns(self, side: Side) -> list[Column]:
        """Returns the columns that make up one side: those of its template, or else a single one."""
        template = self._template(side)
        setting = f"`data.{side}_template`" if template else f"`data.columns.{side}`"
        option = setting if self.is_training else f"--column {side}=NAME with"
        if template:
            names = [name for name, _ in _PLACEHOLDER.findall(template) if name]
            if not names:
                raise TrainError(f"{setting} has no column; name one in braces, as in {{sentence}}.")
            return [Column([name], option) for name in names]
        if name := getattr(self, side):
            return [Column([name], option)]
        return [Column((_HEADERLESS_COLUMNS if self.header is False else _USUAL_COLUMNS)[side], option)]

    def _as_word(self, target: str, words: Sequence[str] | None, place: str) -> str:
        """Returns the word for a target that is a class's number. Without `words`, the target stays as it is."""
        if not words:
            return target
        number = label_name(target)
        if not number or (self.target_names and number in words):
            return target
        if not number.isdecimal() or int(number) >= len(words):
            raise TrainError(
                f"{place}: the target {target[:60]!r} has no word in `data.target_names`. Give a number from 0 to "
                f"{len(words) - 1}, or add a word."
            )
        return words[int(number)]


def _fill(template: str, cells: Iterator[Any], place: str) -> str:
    """Returns the template with each of its columns replaced by the next of the cells."""

    def replacement(match: re.Match[str]) -> str:
        """Returns a placeholder's cell, rounded if the template says so, or the brace that a doubled one means."""
        column, decimals = match.groups()
        if column is None:
            return match[0][0]
        text = text_of(next(cells), place, column).strip()
        try:
            return text if decimals is None else f"{float(text):.{decimals}f}"
        except ValueError:
            raise TrainError(
                f"{place}: {match[0]} rounds a number, but the cell is {text[:60]!r}. Correct it."
            ) from None

    return _PLACEHOLDER.sub(replacement, template)
