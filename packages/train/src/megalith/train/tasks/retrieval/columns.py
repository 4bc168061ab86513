"""Finds out whether a table has queries with their documents or scored pairs of texts, and in which columns."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from megalith.indexed_data import Column, column_names, read_table, table_format
from megalith.train._common import usual_columns
from megalith.train.config.registry import flag_of
from megalith.train.errors import TrainError
from megalith.train.tasks.retrieval.settings import RetrievalData
from megalith.train.tasks.shared.cells import label_name, number_in
from megalith.train.tasks.shared.columns import column_setting, find_column, ignore_setting, is_column_number

IDENTITY_KEY = "retrieval_columns"
"""The entry of `Task.identity` that stores the columns which training read."""
_FORMAT_VERSION = 1

QUERY_ROLES, PAIR_ROLES = ("query", "positive", "negatives"), ("text", "text_pair", "label")
QUERY = ("query", "anchor", "question")
POSITIVE = ("positive", "positives", "pos", "pos_doc", "positive_passages", "positive_ctxs")
DOCUMENT = ("document", "documents", "doc", "passage", "passages", "context", "answer")
_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_doc|_passages|_ctxs)?_?\d*")
_USUAL = {
    "query": (*QUERY, *usual_columns.TEXT),
    "positive": (*POSITIVE, *DOCUMENT, *usual_columns.TEXT_PAIR),
    "text": (*usual_columns.TEXT, *QUERY),
    "text_pair": (*usual_columns.TEXT_PAIR, *DOCUMENT),
    "label": (*usual_columns.LABEL, "similarity", "similarity_score", "relevance"),
}


class Layout(NamedTuple):
    """The columns of one file."""

    names: Mapping[str, Sequence[str]]
    """The table's own names by role: the `QUERY_ROLES` or the `PAIR_ROLES`. Only negatives have none, or several."""
    has_header: bool = True
    is_squad: bool = False

    @property
    def is_scored(self) -> bool:
        """Returns whether the rows are pairs of texts with a score."""
        return "label" in self.names

    def describe(self) -> str:
        """Returns which columns are read, for `check`."""
        parts = (f"{role} from {', '.join(map(repr, names))}" for role, names in self.names.items() if names)
        return "SQuAD's JSON" if self.is_squad else ", ".join(parts)

    def as_json(self) -> str:
        """Returns the columns as they are stored with the model."""
        return json.dumps({"version": _FORMAT_VERSION, "names": self.names if self.has_header else {}})


@dataclass(frozen=True)
class ColumnChoice:
    """Holds what the user has said about the columns, in a run's settings or a command's options."""

    named: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The columns by role. The role `ignore` has those that do not matter."""
    header: bool | None = None
    trained: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The columns that training read, which are looked for before the usual ones."""
    is_training: bool = False

    @classmethod
    def of_run(cls, data: RetrievalData) -> Self:
        """Returns the choice that a run's settings make."""
        named = data.columns.model_dump(exclude_none=True)
        lists = {role: [names] if isinstance(names, str) else names for role, names in named.items()}
        return cls(lists, data.header, is_training=True)

    @classmethod
    def of_command(cls, identity: Mapping[str, Any], columns: Mapping[str, str], header: bool | None) -> Self:
        """Returns the choice that --column and --header make, for a model with that `Task.identity`."""
        stored = json.loads(identity.get(IDENTITY_KEY) or "{}")
        if stored.get("version", 0) > _FORMAT_VERSION:
            raise TrainError("a later release of Megalith trained this model; upgrade to read it.")
        named = {
            role: name.split(",") if role in ("negatives", "ignore") else [name]
            for role, name in columns.items()
        }
        return cls(named, header, stored.get("names", {}))

    def option(self, name: str) -> str:
        """Returns what the user calls a setting such as `max_length`, for messages."""
        return f"`data.{name}`" if self.is_training else flag_of(name)

    def column(self, role: str, usual: Sequence[str]) -> Column:
        """Returns a role's column: the one that the user names, or else training's, or else one of the usual names."""
        names = self.named.get(role) or [*self.trained.get(role, ()), *usual]
        return Column(names, f"`data.columns.{role}`" if self.is_training else f"--column {role}=NAME with")

    @property
    def has_header(self) -> bool:
        """Returns whether a CSV or TSV file names its columns. By default it does, unless only numbers are given."""
        names = [name for names in self.named.values() for name in names]
        return not (names and all(map(is_column_number, names))) if self.header is None else self.header

    def layout(self, file: str, *, labelled: bool = True) -> Layout:
        """Returns a file's columns, or raises. Without `labelled`, they are a query's, and no score is looked for."""
        if file == "-" or Path(file).is_fifo():
            raise TrainError(f"{file} is a pipe, and a table is read twice. Save it as a file.")
        of_queries, of_pairs = (self.named.keys() & roles for roles in (QUERY_ROLES, PAIR_ROLES))
        if of_queries and of_pairs:
            raise TrainError(
                f"the columns {min(of_queries)} and {min(of_pairs)} are both named. Name query, positive and any "
                "negatives; or, for scored pairs, text, text_pair and label."
            )
        if not self.has_header or (
            self.header is None and not self.named and self.starts_with_scored_pair(file)
        ):
            return self._layout_by_position(
                file, bool(of_pairs) or (labelled and not of_queries and self._ends_in_number(file)), labelled
            )

        keys = column_names(
            file, [self.column("query", [*self.named.get("text", ()), *_USUAL["query"]])], every_row=True
        )
        if not keys:
            raise TrainError(f"{file} has no examples. Give a file that has some.")
        if "paragraphs" in keys and not self.named:
            return Layout({"query": ["question"], "positive": ["context"], "negatives": []}, is_squad=True)
        ignored = {find_column([name], keys) for name in self.named.get("ignore", ())}
        keys = [key for key in keys if key not in ignored]
        has_scores = (
            labelled and self.column("label", _USUAL["label"]).find(keys) and not find_column(POSITIVE, keys)
        )
        if of_pairs or (has_scores and not of_queries):
            roles = PAIR_ROLES if labelled else PAIR_ROLES[:2]
            return self._with_roles([[self._find(file, role, keys)] for role in roles], labelled)
        names = [*([self._find(file, role, keys)] for role in QUERY_ROLES[:2]), self._negatives(file, keys)]
        if (
            labelled
            and not (names[2] or "positive" in self.named)
            and (label := find_column(["label"], keys))
        ):
            raise TrainError(
                f"{file} has a column {label!r}, which may say that some rows' texts do not belong together. If so, "
                f"read it as scored pairs, with {column_setting('text_pair', names[1][0], self.is_training)}; if not, "
                f"add {ignore_setting(label, self.is_training)}."
            )
        return self._with_roles(names, False)

    def _with_roles(self, names: list[list[str]], is_scored: bool, has_header: bool = True) -> Layout:
        """Returns the layout in which these columns have the roles, in their order."""
        return Layout(
            dict(zip(PAIR_ROLES if is_scored else QUERY_ROLES, [*names, []], strict=False)), has_header
        )

    def _find(self, file: str, role: str, keys: Sequence[str]) -> str:
        """Returns the table's own name for a role's column, or raises."""
        return self._key(file, role, self.column(role, _USUAL[role]), keys)

    def _key(self, file: str, role: str, column: Column, keys: Sequence[str]) -> str:
        """Returns the file's own name for a column, or raises with the names that the file has."""
        if (key := column.find(keys)) is None:
            no_header = "`data.header`=false" if self.is_training else "--no-header"
            raise TrainError(
                f"{file} has no column {column.names[0]!r}; it has {', '.join(repr(key[:40]) for key in keys[:10])}. "
                f"Name one with {column_setting(role, 'NAME', self.is_training)}"
                + (
                    f", or add {no_header} if the file has no header."
                    if table_format(file) in ("csv", "tsv")
                    else "."
                )
            )
        return key

    def _negatives(self, file: str, keys: Sequence[str]) -> list[str]:
        """Returns the columns of negatives: those that the user named, or else those with a trained or usual name."""
        if named := self.named.get("negatives"):
            return [self._key(file, "negatives", Column([name], ""), keys) for name in named]
        trained = self.trained.get("negatives", ())
        return [
            key for key in keys if key in trained or _NEGATIVE.fullmatch("_".join(key.casefold().split()))
        ]

    def _layout_by_position(self, file: str, is_scored: bool, labelled: bool) -> Layout:
        """Returns the columns of a file without a header: two texts, and then a score or any negatives."""
        roles = PAIR_ROLES if is_scored else QUERY_ROLES
        names = [list(self.named.get(role, [str(position)])) for position, role in enumerate(roles[:2])]
        if is_scored:
            return self._with_roles(
                [*names, *[list(self.named.get("label", ["-1"]))] * labelled], labelled, False
            )
        is_chosen = self.named.keys() & QUERY_ROLES or self._ends_in_number(file)
        others = [] if is_chosen else map(str, range(2, len(column_names(file, []))))
        negatives = self.named.get("negatives") or [
            name for name in others if name not in self.named.get("ignore", ())
        ]
        return self._with_roles([*names, list(negatives)], False, False)

    def starts_with_scored_pair(self, file: str) -> bool:
        """Returns whether a table's first row is two texts and a number, and so no header, as in STS-B's files."""
        if table_format(file) not in ("csv", "tsv") or not self._ends_in_number(file, rows=1):
            return False
        keys = column_names(file, [])
        return len(keys) == 3 and not self.column("query", _USUAL["query"]).find(keys)

    def _ends_in_number(self, file: str, rows: int = 20) -> bool:
        """Returns whether most of a table's first rows end in a number."""
        first = islice(read_table(file, [Column(["-1"], "the last column")], header=False), rows)
        are_numbers = [number_in(label_name(row.values[0])) is not None for row in first]
        return 2 * sum(are_numbers) > len(are_numbers)
