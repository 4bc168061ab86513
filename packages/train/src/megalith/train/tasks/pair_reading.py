"""How a table's columns, or the lines of two files, become sources and targets."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from megalith.indexed_data import Column, column_names, read_inputs, read_pairs, read_table, table_format
from megalith.train.errors import TrainError
from megalith.train.heads.examples import label_name, text_of
from megalith.train.settings.pairs import PairData

_FORMAT_VERSION = 1
_USUAL = {"source": ("source", "src"), "target": ("target", "tgt")}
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
    is_training: bool = True

    @classmethod
    def of(cls, data: PairData) -> Self:
        templates = data.source_template, data.target_template
        return cls(data.columns.source, data.columns.target, data.header, *templates, data.target_names)

    def stored(self) -> str:
        return json.dumps({"version": _FORMAT_VERSION, **asdict(self), "is_training": False})

    @classmethod
    def for_file(cls, stored: str | None, file: str) -> Self:
        """What training did, unless the file is no table, or has sources ready."""
        if stored is None or not table_format(file) or cls()._has_sources(file):
            return cls(is_training=False)
        values = json.loads(stored)
        if values.pop("version") > _FORMAT_VERSION:
            raise TrainError("a later release of Megalith trained this model; upgrade to read it.")
        return cls(**values)

    def read(self, source_file: str, target_file: str | None) -> Sequence[list[str]]:
        """With no target file, the source file is a table of both."""
        if target_file is None or (target_file == source_file and table_format(source_file)):
            return self.table(source_file, ["source", "target"])
        if not (table_format(source_file) or table_format(target_file)):
            sources, targets = read_pairs(source_file, target_file)
        else:
            sources = read_inputs(source_file, self._columns("source")[0])
            targets = read_inputs(target_file, self._columns("target")[0])
        if len(sources) != len(targets):
            raise TrainError(
                f"{source_file} has {len(sources):,} rows and {target_file} has {len(targets):,}. Give each source "
                "one target, best in one table."
            )
        return sources, [self._named(text, f"{target_file}, row {n}") for n, text in enumerate(targets, 1)]

    def table(self, file: str, sides: Sequence[str]) -> list[list[str]]:
        columns = [column for side in sides for column in self._columns(side)]
        header = not all(column.is_numbered for column in columns) if self.header is None else self.header
        found: list[list[str]] = [[] for _ in sides]
        for row in read_table(file, columns, header=header):
            place, cells = f"{file}, {row.place}", iter(row.values)
            for side, texts in zip(sides, found, strict=True):
                template = getattr(self, f"{side}_template")
                text = _filled(template, cells, place) if template else text_of(next(cells), place, side)
                texts.append(self._named(text, place) if side == "target" else text)
        return found

    def _has_sources(self, file: str) -> bool:
        (column,) = self._columns("source")
        return column.find(column_names(file, [column])) is not None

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

    def _named(self, target: str, place: str) -> str:
        names, number = self.target_names, label_name(target)
        if not names or not number or number in names:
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
