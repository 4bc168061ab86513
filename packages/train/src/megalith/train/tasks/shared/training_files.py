"""Reads the files of `data.train`, and reports each one's share of the training samples."""

from collections.abc import Callable, Sequence
from typing import TypeVar, get_args

from megalith.train.checkpoint.data_files import DataFile
from megalith.train.config.run import RunConfig
from megalith.train.config.task_settings import FileList
from megalith.train.errors import Problems
from megalith.train.interfaces.data import Portion, Rows, Samples
from megalith.train.interfaces.evaluation import Part
from megalith.train.interfaces.task import Task

T = TypeVar("T")


def read_training_files(task: Task, files: FileList, read: Callable[[str, str | None], T]) -> list[T]:
    """Returns `read(file, targets)` for each training file.

    If one has a problem, the run ends here. So the task's validation and test files are then read too, and the
    problems of all files are raised together.
    """
    problems, results = Problems(), []
    for file, targets in files.sets():
        with problems.noting():
            results.append(read(file, targets))
    if len(results) < len(files.sets()):
        for part in get_args(Part):
            with problems.noting():
                task.evaluations(part)
    problems.raise_any()
    return results


class MixedRows(Rows):
    """The rows of several files, of which `check` lists each with its share."""

    def __init__(
        self,
        source: Samples,
        config: RunConfig,
        files: Sequence[DataFile],
        portions: Sequence[Portion],
        *,
        shaped_by: Sequence[str],
    ) -> None:
        super().__init__(source, config, files, shaped_by=shaped_by)
        self._portions = list(portions)

    def portions(self) -> list[Portion]:
        """Returns one portion for each file."""
        return self._portions
