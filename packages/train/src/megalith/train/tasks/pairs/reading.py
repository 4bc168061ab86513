"""How a table's columns, or the lines of two files, become sources and targets."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import Any, Self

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
from megalith.train.tasks.shared.unread import Meaning, UnreadColumns, ignore_option

_FORMAT_VERSION = 1
_USUAL = {"source": usual_columns.SOURCE, "target": usual_columns.TARGET}
_MORE_SOURCE = Meaning(
    "prefix|instruction|question|context|passage|system|history",
    "a part of the source",
    "Build the source from its columns with `data.source_template`",
)
# A doubled brace, which stands for one; or a column, and perhaps the decimals to round it to.
_SLOT = re.compile(r"\{\{|\}\}|\{([^{}]+?)(?::\.([0-9])f)?\}")


@dataclass(frozen=True)
class PairReading:
    """As the fields of `PairData`. It is kept with the model, so that `test` reads the same tables."""

    source: str | None = None
    target: str | None = None
    header: bool | None = None
    source_template: str | None = None
    target_template: str | None = None
    target_names: list[str] | None = None
    ignore: list[str] | None = None
    is_training: bool = True

    @classmethod
    def of(cls, data: PairData) -> Self:
        templates = data.source_template, data.target_template
        return cls(
            data.columns.source,
            data.columns.target,
            data.header,
            *templates,
            data.target_names,
            data.columns.ignore,
        )

    def stored(self) -> str:
        return json.dumps({"version": _FORMAT_VERSION, **asdict(self), "is_training": False})

    @classmethod
    def for_file(cls, stored: str | None, file: str) -> Self:
        """Returns training's reading, unless the file is no table, or lacks its columns and has sources ready."""
        if stored is None or not table_format(file):
            return cls(is_training=False)
        values = json.loads(stored)
        if values.pop("version") > _FORMAT_VERSION:
            raise TrainError("a later release of Megalith trained this model; upgrade to read it.")
        learnt, usual = cls(**values), cls(ignore=values.get("ignore"), is_training=False)
        return usual if not learnt.has_sources(file) and usual.has_sources(file) else learnt

    def read(self, source_file: str, target_file: str | None) -> Iterator[Sequence[str]]:
        """Yields each source with its target. With no target file, the source file is a table of both."""
        if target_file is None or (target_file == source_file and table_format(source_file)):
            yield from self.table(source_file, ["source", "target"])
            return
        is_text = not (table_format(source_file) or table_format(target_file))
        pairs = stream_pairs(source_file, target_file) if is_text else self._joined(source_file, target_file)
        for number, (source, target) in enumerate(pairs, 1):
            yield source, self._named(target, self.target_names, f"{target_file}, row {number}")

    def table(self, file: str, sides: Sequence[str]) -> Iterator[list[str]]:
        """Yields those sides of each row."""
        columns = [column for side in sides for column in self._columns(side)]
        header = not all(column.is_numbered for column in columns) if self.header is None else self.header
        # Whoever writes a template has chosen among the columns.
        keys = column_names(file, columns, every_row=True) if header and not self.source_template else []
        read = [key for column in columns if (key := column.find(keys))]
        unread = UnreadColumns(keys, [_MORE_SOURCE], read, self.ignore or (), ignore_option(self.is_training))
        names = self.target_names
        if "target" in sides and not (names or self.target_template):
            names = class_names(file, columns[-1])
        for row in read_table(file, [*columns, *unread.columns.values()], header=header):
            place, cells, texts = f"{file}, {row.place}", iter(row.values), []
            for side in sides:
                template = getattr(self, f"{side}_template")
                text = _filled(template, cells, place) if template else text_of(next(cells), place, side)
                texts.append(self._named(text, names, place) if side == "target" else text)
            unread.check(place, dict(zip(unread.columns, cells, strict=True)), texts)
            yield texts

    def _joined(self, source_file: str, target_file: str) -> Iterator[tuple[str, str]]:
        """Yields the rows of two files side by side, where one of them at least is a table."""
        sources = targets = 0
        for source, target in zip_longest(
            stream_inputs(source_file, self._columns("source")[0]),
            stream_inputs(target_file, self._columns("target")[0]),
        ):
            sources, targets = sources + (source is not None), targets + (target is not None)
            if sources == targets:
                yield source, target
        if sources != targets:
            raise TrainError(
                f"{source_file} has {sources:,} rows and {target_file} has {targets:,}. Give each source one target, "
                "best in one table."
            )

    def has_sources(self, file: str) -> bool:
        """Returns whether the table has the source's columns by name. Almost any table has numbered ones."""
        columns = self._columns("source")
        keys = column_names(file, columns)
        return all(not column.is_numbered and column.find(keys) is not None for column in columns)

    def _columns(self, side: str) -> list[Column]:
        option = f"`data.columns.{side}`" if self.is_training else f"--column {side}=NAME with"
        if template := getattr(self, f"{side}_template"):
            option = f"`data.{side}_template`" if self.is_training else option
            if not (names := [name for name, _ in _SLOT.findall(template) if name]):
                raise TrainError(
                    f"`data.{side}_template` has no column; name one in braces, as in {{sentence}}."
                )
            return [Column([name], option) for name in names]
        usual = _USUAL[side] if self.header is not False else ["0" if side == "source" else "-1"]
        return [Column([name] if (name := getattr(self, side)) else usual, option)]

    def _named(self, target: str, names: Sequence[str] | None, place: str) -> str:
        number = label_name(target) if names else ""
        if not names or not number or (self.target_names and number in names):
            return target
        if not number.isdecimal() or int(number) >= len(names):
            raise TrainError(
                f"{place}: the target {target[:60]!r} has no word in `data.target_names`. Give a number from 0 to "
                f"{len(names) - 1}, or add a word."
            )
        return names[int(number)]


def _filled(template: str, cells: Iterator[Any], place: str) -> str:
    def fill(slot: re.Match[str]) -> str:
        if slot[1] is None:
            return slot[0][0]
        text = text_of(next(cells), place, slot[1]).strip()
        try:
            return text if slot[2] is None else f"{float(text):.{slot[2]}f}"
        except ValueError:
            raise TrainError(
                f"{place}: {slot[0]} rounds a number, but the cell is {text[:60]!r}. Correct it."
            ) from None

    return _SLOT.sub(fill, template)
