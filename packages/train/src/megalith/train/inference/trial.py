"""One job of `megalith test`, and what the user asks of it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from megalith.train.errors import TrainError
from megalith.train.inference.running import Running

PERPLEXITIES = ("loss", "perplexity", "word_perplexity", "bits_per_byte")
"""Names for `metric` that ask for nothing beyond the loss."""


@dataclass(frozen=True)
class Request:
    """The options that depend on the job, as `evaluate` has them."""

    references: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    header: bool | None = None
    metric: str | None = None
    average: str | None = None
    positive_class: str | None = None
    language: str | None = None
    predictions: str | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    window: int | None = None
    stride: int | None = None
    no_answer_threshold: float | None = None

    def allow(self, job: str, names: Collection[str], roles: Collection[str]) -> None:
        """Raises for any other option, or column, which would be ignored."""
        for name in (one.name for one in fields(self) if one.name not in (*names, "columns")):
            if getattr(self, name) != getattr(Request(), name):
                raise TrainError(f"--{name.replace('_', '-')} means nothing to {job}; leave it out.")
        if unknown := sorted(self.columns.keys() - set(roles)):
            raise TrainError(f"{job} reads no column {unknown[0]}; --column takes {', '.join(roles)}.")

    def sets(self, files: Sequence[str]) -> list[tuple[str, str | None]]:
        """Each file, with any file of its labels."""
        if self.references and len(self.references) != len(files):
            raise TrainError("--references needs one file for each file of --input.")
        return list(itertools.zip_longest(files, self.references))


class Outcome(NamedTuple):
    scores: dict[str, float]
    predictions: Sequence[Mapping[str, Any]] = ()


class Trial(ABC):
    """It reads and checks its files when it is made, and is then sent to the ranks."""

    eval_options = ""
    """With which `megalith eval` gives its score for the predictions."""

    @abstractmethod
    def run(self, running: Running) -> Outcome:
        """Every rank calls it."""
