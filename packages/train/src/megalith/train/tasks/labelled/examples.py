"""Labelled examples as a file has them, before they are tokenized."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from megalith.train.errors import TrainError


class Example(NamedTuple):
    """One row of a file, or one input that is given in Python."""

    place: str
    """Its file and row, for error messages."""
    texts: tuple[str, ...]
    """A text and any second one; a sentence's words; or a question and its context."""
    label: Any = None
    """Its class, its words' tags, or its answers. It is None in `predict`."""
    id: Any = None
    class_names: Mapping[str, str] = {}
    """The names that its file stores for labels that are numbers."""

    def content(self) -> bytes:
        """Returns the example's part of its file's digest. Checkpoints store that, so these bytes must not change."""
        return repr((self.texts, self.label)).encode()

    def error(self, problem: str) -> TrainError:
        """Returns an error that names the example's file and row, and then the problem."""
        return TrainError(f"{self.place}: {problem}")


class ExampleFile(NamedTuple):
    """A file whose columns have been found."""

    examples: Iterable[Example]
    """They may be read from the file as they are asked for, and then only once."""
    columns: Mapping[str, str] = {}
    """The table's own name for each column that is read, by its role."""
    description: str = ""
    """What the file is, for `check`, if it is no table."""


def no_examples_error(file: str, *, has_rows: bool) -> TrainError:
    """Returns the error for a file that is empty, or whose rows are all marked as unlabelled."""
    cause = ", since each label says that its row has none, as -1 does" if has_rows else ""
    return TrainError(f"{file} has no examples{cause}. Give a file that has some.")


def describe_unlabelled(file: str, count: int, total: int) -> str:
    """Returns a sentence on how many of a file's rows are left out for having no label."""
    return f"{count:,} of the {total:,} rows of {file} are left out, since a label such as -1 says that they have none."
