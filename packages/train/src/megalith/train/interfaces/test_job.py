"""What a task gives `megalith test`: a job that scores a trained model on some files."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from megalith.indexed_data import Url, is_url
from megalith.models import ModelConfig
from megalith.train.config.task_settings import FileWithTargets
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.evaluation import Direction
from megalith.train.interfaces.offer import Offer
from megalith.train.interfaces.opened_model import OpenedModel


@dataclass(frozen=True)
class TestRequest:
    """The files to score, and the options that depend on the job. They have the names that `evaluate` gives them."""

    files: Sequence[str]
    references: Sequence[str] | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    header: bool | None = None
    metric: str | None = None
    average: str | None = None
    positive_class: str | None = None
    language: str | None = None
    predictions: str | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    stride: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The values that the user gave to the tasks' own `test_options`."""

    def given_options(self) -> list[str]:
        """Returns the keywords of the options that the user has set, apart from the files and their columns."""
        common = {
            name: value for name, value in vars(self).items() if name not in ("files", "columns", "options")
        }
        return [name for name, value in {**common, **self.options}.items() if value is not None]

    def sets(self) -> list[FileWithTargets]:
        """Returns each file with its file of references, or with None."""
        if self.references and len(self.references) != len(self.files):
            raise TrainError("--references needs one file for each file of --input.")
        return list(itertools.zip_longest(self.files, self.references or ()))


class TestResult(NamedTuple):
    """The scores to print, and the rows to write to --predictions. Each row starts with its `input`."""

    scores: dict[str, float]
    predictions: Sequence[Mapping[str, Any]] = ()


class TestJob(ABC):
    """One way to score a model. It is made in one process, and may then be pickled and sent to the ranks."""

    reads_files = True
    """Whether the job needs --input. Only one that does not is asked for an offer when there is no file."""
    eval_options = ""
    """The options with which `megalith eval` gives the same score from the predictions."""
    metrics: Mapping[str, Direction] = {}
    """The scores of `run` that `validation.suites` logs, each with "min" or "max", whichever is better."""

    @classmethod
    @abstractmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Returns an offer if this job can score that model on those files. Every job is asked, so be quick."""

    @abstractmethod
    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        """Reads and checks the files, before any weights are loaded."""

    @abstractmethod
    def run(self, runner: BatchRunner) -> TestResult:
        """Runs the model and scores it. Every rank calls this."""

    def update_model(self, model: ModelConfig) -> None:  # noqa: B027  Most jobs have nothing to update.
        """Takes over what a run's validation has chosen, such as a threshold. A suite gets this before each `run`."""


def indexed_prefix(file: str) -> str | None:
    """Returns the name without .bin or .idx if it names an indexed dataset, and otherwise None."""
    prefix = file.removesuffix(".idx").removesuffix(".bin")
    index = f"{prefix}.idx"
    exists = Url(index).info() is not None if is_url(file) else Path(index).expanduser().is_file()
    return prefix if exists else None
