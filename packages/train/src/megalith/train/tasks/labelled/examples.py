"""Labelled texts as a file has them, and the settings by which they are read."""

import json
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from megalith.indexed_data import Column, class_names, column_names, read_table
from megalith.train.errors import TrainError, did_you_mean
from megalith.train.tasks.shared.cells import texts_in
from megalith.train.tasks.shared.unread import Meaning, UnreadColumns, ignore_option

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
    class_names: Mapping[str, str] = {}
    """The names that its file stores for labels that are numbers."""

    def content(self) -> bytes:
        """Returns what the digest of its file is made of."""
        return repr((self.texts, self.label)).encode()

    def refusal(self, problem: str) -> TrainError:
        return TrainError(f"{self.place}: {problem}")


class Examples(NamedTuple):
    file: str
    rows: Iterable[Example]
    """They may be read from the file as they are asked for, and then only once."""
    columns: Mapping[str, str] = {}
    """The table's own name for each, by its role."""
    form: str = ""
    """What the file is, if it is no table."""


@dataclass(frozen=True)
class Reading:
    """How files become a model's inputs. It is kept with the model, so that `test` and `predict` do the same."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """Those that the user names, by role."""
    ignored: Sequence[str] = ()
    """The columns that the user has called irrelevant."""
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
        return json.dumps(
            {"version": _FORMAT_VERSION, **values} | ({"ignored": self.ignored} if self.ignored else {})
        )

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
        self,
        file: str,
        usual: Mapping[str, Sequence[str]],
        optional: Collection[str] = (),
        meanings: Sequence[Meaning] = (),
    ) -> tuple[dict[str, str], Iterator[tuple[str, dict[str, Any]]]]:
        """Returns the name that the table has for each role, and each row's place and values.

        A row may lack an `optional` role, and so may the table, unless the user names it or training had it. A row is
        refused if it has something in another column with one of these `meanings`. Without a header, the needed
        roles stand in their order, and the last of several at the row's end.
        """
        option = ignore_option(self.is_training)
        expected = {*self.columns, *(self.learnt.columns if self.learnt else ())}
        needed = [role for role in usual if role not in optional or role in expected]
        if not self.has_header:
            places = [*map(str, range(len(needed) - 1)), "-1" if len(needed) > 1 else "0"]
            names = {role: self.columns.get(role, place) for role, place in zip(needed, places, strict=True)}
            columns = {role: Column([name], self.option(f"columns.{role}")) for role, name in names.items()}
            # A column between the first and the last is most likely a second text, unless the user chose the first.
            is_open = meanings and len(needed) == 2 and needed[0] not in self.columns
            between = [meaning._replace(names="1") for meaning in meanings]
            unread = UnreadColumns(["1"] * bool(is_open), between, names.values(), self.ignored, option)
            return names, _rows(file, columns, unread, header=False)
        columns = {role: self.column(role, names) for role, names in usual.items()}
        keys = column_names(file, [columns[role] for role in needed], every_row=True)
        usable = [key for key in keys if key not in self.ignored]
        found = {
            role: key
            for role, column in columns.items()
            if (key := column.find(keys if role in expected else usable)) is not None
        }
        if not found.keys() >= set(needed) and (learnt := self.learnt) and self.header is None:
            named = {role: name for role, name in learnt.columns.items() if role in usual} | dict(
                self.columns
            )
            if any(Column([name], "").is_numbered for name in named.values()):
                return replace(self, columns=named, header=learnt.has_header).table(
                    file, usual, optional, meanings
                )
        wanted = {
            role: replace(column, optional=role in optional and role in found)
            for role, column in columns.items()
            if role in found or role in needed
        }
        for role, key in found.items() if self.ignored else ():
            wanted[role] = replace(wanted[role], names=[key])
        unread = UnreadColumns(keys, meanings, found.values(), self.ignored, option)
        return {role: self.columns.get(role, key) for role, key in found.items()}, _rows(file, wanted, unread)


def _rows(
    file: str, columns: Mapping[str, Column], unread: UnreadColumns, header: bool = True
) -> Iterator[tuple[str, dict[str, Any]]]:
    every = {**columns, **unread.columns}
    for row in read_table(file, list(every.values()), header=header):
        place, cells = f"{file}, {row.place}", dict(zip(every, row.values, strict=True))
        if unread.columns:
            own = {role: cells[role] for role in columns}
            unread.check(place, cells, list(texts_in(own)))
            cells = own
        yield place, cells


def stored_names(file: str, column: str | None) -> dict[str, str]:
    """Returns the names that a Parquet file has for the class numbers in that column, by the number's text."""
    names = class_names(file, Column([column], "")) if column else []
    return {str(number): name for number, name in enumerate(names)}


def _plain(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label


def refuse_twins(labelled: Iterable[Example], noun: str) -> None:
    """Only the user knows whether `Spam` and `spam` are two classes. Each example has one label."""
    spellings = dict[str, str]()
    for example in labelled:
        label = example.label
        if (first := spellings.setdefault(_plain(label), label)) != label:
            raise example.refusal(
                f"the {noun} {label[:60]!r} is also spelt {first[:60]!r}. List all {noun}s in `data.labels`: with one "
                "of the two they count as one, and with both as two."
            )


class LabelNumbers:
    """Finds a file's labels among a head's: as they are, in another case or with a full stop, or by their number."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._exact = {label: number for number, label in enumerate(labels)}
        self._loose = {_plain(label): number for number, label in enumerate(labels)}
        if not any(label.lstrip("-").isdecimal() for label in labels):
            self._loose |= {str(number): number for number in range(len(labels))}
        self._last_names: Mapping[str, str] = {}
        self._knows_last_names = False

    def find(self, label: str, class_names: Mapping[str, str] = {}) -> int | None:
        """A number that the file has a name for goes by that name, unless the head calls its classes otherwise."""
        name = self.name_of(label, class_names)
        return self._exact[name] if name in self._exact else self._loose.get(_plain(name))

    def name_of(self, label: str, class_names: Mapping[str, str]) -> str:
        if label not in class_names:
            return label
        if class_names is not self._last_names:
            known = [name for name in class_names.values() if self.find(name) is not None]
            self._last_names = class_names
            self._knows_last_names = len(known) == len(class_names) or not all(map(str.isdecimal, known))
        return class_names[label] if self._knows_last_names else label

    def refusal(self, example: Example, name: str, reading: Reading, noun: str = "label") -> TrainError:
        name, more = self.name_of(name, example.class_names), len(self._labels) - _LABELS_SHOWN
        listed = ", ".join(self._labels[:_LABELS_SHOWN]) + f" and {more:,} more" * (more > 0)
        fix = (
            "Correct it, or add it to the training files or to `data.labels`."
            if reading.is_training
            else "Correct it, or give the file the model's names."
        )
        hint = did_you_mean(name, self._labels)
        return example.refusal(f"the {noun} {name[:60]!r} is none of the model's ({listed}).{hint} {fix}")
