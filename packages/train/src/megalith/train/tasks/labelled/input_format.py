"""The settings by which labelled files become a model's inputs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from megalith.indexed_data import Column
from megalith.train.config.registry import flag_of
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.settings import LabelledData
from megalith.train.tasks.shared.columns import is_column_number

_FORMAT_VERSION = 1
IDENTITY_KEY = "reading"
"""The entry of `Task.identity` that stores the format."""

# Checkpoints store a digest of these fields as JSON, so their names and their order must not change.
_STORED_FIELDS = (
    "columns",
    "header",
    "max_length",
    "cut",
    "stride",
    "max_question_length",
    "max_answer_length",
    "no_answer_threshold",
)
_STORED_IF_SET = ("ignored", "label_separator")


@dataclass(frozen=True)
class InputFormat:
    """The columns and lengths of a model's inputs. It is stored with the model, for `test` and `predict`.

    A field with no docstring is the `data` setting of the same name, which not every task has.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    """The columns that the user names, by role."""
    ignored: Sequence[str] = ()
    """The columns that the user has called irrelevant."""
    header: bool | None = None
    max_length: int | None = None
    cut: Literal["right", "left"] = "right"
    stride: int | None = None
    max_question_length: int = 64
    max_answer_length: int = 30
    no_answer_threshold: float | None = None
    label_separator: str | None = None
    threshold: float | None = None
    """What replaces the threshold of a multi-label head."""
    top_k: int | None = None
    """How many of the likeliest classes a prediction names with their probabilities."""
    probabilities: bool = False
    """Whether a prediction names all classes with their probabilities."""
    lists_probabilities: bool = False
    """Whether a metric needs the probabilities of all classes, however many they are."""
    trained: "InputFormat | None" = None
    """The format of the first training file, with the columns that were found in it. Other files follow it."""
    is_training: bool = False
    """Whether a run's settings gave the format, and not a command's options."""

    @classmethod
    def of(cls, data: LabelledData) -> Self:
        """Returns the format that a run's settings give."""
        columns = data.columns.model_dump(exclude_none=True)
        ignored = columns.pop("ignore", ())
        settings = data.model_dump(include={one.name for one in fields(cls)} - {"columns"})
        return cls(columns, ignored, **settings, is_training=True)

    @classmethod
    def like_training(cls, identity: Mapping[str, str | None]) -> Self:
        """Returns the format in which a model with that `Task.identity` reads new files."""
        stored = identity.get(IDENTITY_KEY)
        if stored is None:
            return cls()
        values = json.loads(stored)
        if values.pop("version") > _FORMAT_VERSION:
            raise TrainError("a later release of Megalith trained this model; upgrade to read it.")
        trained = cls(**values)
        return replace(trained, columns={}, header=None, trained=trained)

    def with_columns(self, columns: Mapping[str, str]) -> Self:
        """Returns the format with the columns that --column names by role, or says to ignore."""
        named = {role: name for role, name in columns.items() if role != "ignore"}
        ignored = [*self.ignored, *columns["ignore"].split(",")] if "ignore" in columns else self.ignored
        return replace(self, columns=named, ignored=ignored)

    def with_options(self, **options: Any) -> Self:
        """Returns the format with each of these fields replaced, unless its value is None."""
        return replace(self, **{name: value for name, value in options.items() if value is not None})

    def as_json(self) -> str:
        """Returns the format as it is stored with the model."""
        values = {"version": _FORMAT_VERSION} | {name: getattr(self, name) for name in _STORED_FIELDS}
        return json.dumps(values | {name: value for name in _STORED_IF_SET if (value := getattr(self, name))})

    @property
    def has_header(self) -> bool:
        """Returns whether a CSV or TSV file names its columns. By default it does, unless only numbers are given."""
        if self.header is not None:
            return self.header
        return not (self.columns and all(map(is_column_number, self.columns.values())))

    @property
    def trained_columns(self) -> Mapping[str, str]:
        """Returns the columns that training read, by role, if they are known."""
        return self.trained.columns if self.trained else {}

    def column(self, role: str, usual: Sequence[str]) -> Column:
        """Returns a role's column: the one that the user names, or else training's, or else one of the usual names."""
        trained = self.trained_columns.get(role)
        if role in self.columns:
            names = [self.columns[role]]
        elif trained and not is_column_number(trained):
            names = [trained, *usual]
        else:
            names = list(usual)
        return Column(names, self.column_option(role))

    def option(self, name: str) -> str:
        """Returns what the user calls a field such as `max_length`, for messages."""
        return f"`data.{name}`" if self.is_training else flag_of(name)

    def column_option(self, role: str) -> str:
        """Returns the words that complete "Give ... another column" for a role."""
        return f"`data.columns.{role}`" if self.is_training else f"--column {role}=NAME with"
