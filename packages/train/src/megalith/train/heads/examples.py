"""Labelled texts as a file has them, and the settings by which they are read."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from megalith.indexed_data import Column, column_names, read_table
from megalith.train.errors import Problem, TrainError, did_you_mean

_FORMAT_VERSION = 1
_KEPT = ("columns", "header", "max_length", "cut", "stride")
_KEPT_FOR_SPANS = ("max_question_length", "max_answer_length", "no_answer_threshold")
_LABELS_SHOWN = 12


class Example(NamedTuple):
    place: str
    """Its file and row, for messages."""
    texts: tuple[str, ...]
    """A text and any second one; a sentence's words; or a question and its context."""
    label: Any = None
    id: Any = None

    def refusal(self, problem: str) -> TrainError:
        return TrainError(f"{self.place}: {problem}")


class Examples(NamedTuple):
    file: str
    rows: list[Example]
    columns: Mapping[str, str] = {}
    """The table's own name for each, by its role."""
    form: str = ""
    """What the file is, if it is no table."""


@dataclass(frozen=True)
class Reading:
    """How files become a model's inputs. It is kept with the model, so that `test` and `predict` do the same."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """Those that the user names, by role."""
    header: bool | None = None
    max_length: int | None = None
    cut: Literal["right", "left"] = "right"
    stride: int | None = None
    max_question_length: int = 64
    max_answer_length: int = 30
    no_answer_threshold: float | None = None
    learnt: "Reading | None" = None
    """With the columns that training found."""
    is_training: bool = False
    """Whether a run's settings gave it, and not a command's options."""

    def option(self, name: str) -> str:
        """What the user calls a setting, such as `max_length` or `columns.text`."""
        if self.is_training:
            return f"`data.{name}`"
        section, _, role = name.partition(".")
        return f"--column {role}=NAME with" if role else "--" + section.replace("_", "-")

    def stored(self) -> str:
        values = {name: getattr(self, name) for name in (*_KEPT, *_KEPT_FOR_SPANS)}
        return json.dumps({"version": _FORMAT_VERSION, **values})

    @classmethod
    def after(cls, stored: str | None) -> Self:
        """For other files than those that the model was trained on."""
        if stored is None:
            return cls()
        values = json.loads(stored)
        if values.pop("version") > _FORMAT_VERSION:
            raise TrainError("a later release of Megalith trained this model; upgrade to read it.")
        learnt = cls(**values)
        return replace(learnt, columns={}, header=None, learnt=learnt)

    @property
    def has_header(self) -> bool:
        is_numbered = self.columns and all(Column([name], "").is_numbered for name in self.columns.values())
        return not is_numbered if self.header is None else self.header

    def column(self, role: str, usual: Sequence[str]) -> Column:
        names = list(usual)
        if role in self.columns:
            names = [self.columns[role]]
        elif self.learnt and (known := self.learnt.columns.get(role)) and not Column([known], "").is_numbered:
            names.insert(0, known)
        return Column(names, self.option(f"columns.{role}"))

    def table(
        self, file: str, usual: Mapping[str, Sequence[str]], optional: Collection[str] = ()
    ) -> tuple[dict[str, str], Iterator[tuple[str, dict[str, Any]]]]:
        """The name that the table has for each role, and each row's place and values.

        Without a header, the needed roles stand in their order, and the last of several at the row's end.
        """
        needed = [role for role in usual if role not in optional or role in self.columns]
        if not self.has_header:
            places = [*map(str, range(len(needed) - 1)), "-1" if len(needed) > 1 else "0"]
            names = {role: self.columns.get(role, place) for role, place in zip(needed, places, strict=True)}
            columns = {role: Column([name], self.option(f"columns.{role}")) for role, name in names.items()}
            return names, _rows(file, columns, False)
        columns = {role: self.column(role, names) for role, names in usual.items()}
        keys = column_names(file, [columns[role] for role in needed])
        found = {role: key for role, column in columns.items() if (key := column.find(keys)) is not None}
        if not found.keys() >= set(needed) and (learnt := self.learnt) and self.header is None:
            named = {role: name for role, name in learnt.columns.items() if role in usual} | dict(
                self.columns
            )
            if any(Column([name], "").is_numbered for name in named.values()):
                return replace(self, columns=named, header=learnt.has_header).table(file, usual, optional)
        wanted = {role: column for role, column in columns.items() if role in found or role in needed}
        names = {role: self.columns.get(role, key) for role, key in found.items()}
        return names, _rows(file, wanted, True)


def _rows(file: str, columns: Mapping[str, Column], header: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    for row in read_table(file, list(columns.values()), header=header):
        yield f"{file}, {row.place}", dict(zip(columns, row.values, strict=True))


def text_of(value: Any, place: str, role: str) -> str:
    """A number is spelt out, and a missing value is empty."""
    if not isinstance(value, str | int | float | None):
        raise TrainError(
            Problem(f"{place}: the {role} is {str(value)[:40]}, which is no text. Give one text.")
        )
    return "" if value is None else str(value)


def label_name(value: Any) -> str:
    """The same however a table spells it: pandas writes 1 as 1.0 in a column with a gap."""
    text = "" if value is None or value != value else str(value).strip()
    return re.sub(r"^(-?[0-9]+)\.0*$", r"\1", unicodedata.normalize("NFC", text))


def _plain(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label


def refuse_twins(labelled: Iterable[tuple[Example, str]], noun: str) -> None:
    """Only the user knows whether `Spam` and `spam` are two classes."""
    spellings, known = dict[str, str](), set[str]()
    for example, label in labelled:
        if label not in known and (first := spellings.setdefault(_plain(label), label)) != label:
            raise example.refusal(
                f"the {noun} {label[:60]!r} is also spelt {first[:60]!r}. List all {noun}s in `data.labels`: with one "
                "of the two they count as one, and with both as two."
            )
        known.add(label)


class LabelNumbers:
    """Finds a file's labels among a head's: as they are, in another case or with a full stop, or by their number."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._exact = {label: number for number, label in enumerate(labels)}
        self._loose = {_plain(label): number for number, label in enumerate(labels)}
        if not any(label.lstrip("-").isdecimal() for label in labels):
            self._loose |= {str(number): number for number in range(len(labels))}

    def find(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._loose.get(_plain(name))

    def refusal(self, example: Example, name: str, reading: Reading, noun: str = "label") -> TrainError:
        more = len(self._labels) - _LABELS_SHOWN
        listed = ", ".join(self._labels[:_LABELS_SHOWN]) + f" and {more:,} more" * (more > 0)
        fix = (
            "Correct it, or add it to the training files or to `data.labels`."
            if reading.is_training
            else "Correct it, or give the file the model's names."
        )
        hint = did_you_mean(name, self._labels)
        return example.refusal(f"the {noun} {name[:60]!r} is none of the model's ({listed}).{hint} {fix}")
