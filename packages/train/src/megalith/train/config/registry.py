"""The registry of built-in tasks. Every command finds a task here, and nowhere else.

A task is a folder whose `__init__.py` defines `CONTENTS`, a `TaskContents` that names its classes. They are imported
only when they are needed, so reading settings does not import torch, and `--help` does not even import pydantic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, Literal

TASKS = {
    "indexed": "megalith.train.tasks.pretraining",
    "hdf5": "megalith.train.tasks.hdf5",
    "pairs": "megalith.train.tasks.pairs",
    "classification": "megalith.train.tasks.classification",
    "tagging": "megalith.train.tasks.tagging",
    "spans": "megalith.train.tasks.spans",
    "chat": "megalith.train.tasks.chat",
    "preference": "megalith.train.tasks.preference",
    "reward": "megalith.train.tasks.reward",
    "embedding": "megalith.train.tasks.embedding",
    "reranking": "megalith.train.tasks.reranking",
}
"""The folder of each `data.kind`. The first is the default."""

UNTRAINED_TASKS = ["megalith.train.tasks.benchmarks"]
"""The folders that only have jobs for `test` or `predict`."""

Command = Literal["test", "predict"]


@dataclass(frozen=True)
class CommandOption:
    """An option that a task adds to `megalith test` or `megalith predict`, and to their Python equivalents."""

    name: str
    """The Python keyword. The flag is the same, with dashes in place of underscores."""
    help: str
    type: type = str
    """str, int or float; or bool for a flag that takes no value."""
    metavar: str | None = None
    minimum: int | None = None
    """The lowest value that an integer may have."""
    multiple: bool = False
    """Whether the option takes several values. The job then gets a tuple."""
    is_input_file: bool = False
    """Whether the option names a file to read. No output of the command may replace that file."""

    @property
    def flag(self) -> str:
        """Returns the option as it is typed on the command line."""
        return flag_of(self.name)


@dataclass(frozen=True)
class TaskContents:
    """Lists what a task's folder provides. Each class is named as "module:Class", relative to the folder."""

    settings: str = ""
    """The `data` section of a run's settings: a subclass of `config.task_settings.TaskData`."""
    task: str = ""
    """What `train`, `check` and `data batch` use: a subclass of `interfaces.task.Task`."""
    test_jobs: Sequence[str] = ()
    """What `test` can do: subclasses of `interfaces.test_job.TestJob`."""
    predict_jobs: Sequence[str] = ()
    """What `predict` can do: subclasses of `interfaces.predict_job.PredictJob`."""
    test_options: Sequence[CommandOption] = ()
    predict_options: Sequence[CommandOption] = ()


def settings_class(kind: str) -> Any:
    """Returns the class of the `data` section for a built-in kind."""
    return _import_class(TASKS[kind], _contents(TASKS[kind]).settings)


def task_class(kind: str) -> Any:
    """Returns the `Task` class that trains a built-in kind."""
    return _import_class(TASKS[kind], _contents(TASKS[kind]).task)


def job_classes(command: Command) -> list[Any]:
    """Returns the jobs that all tasks have for `test` or `predict`, in the registry's order."""
    jobs = []
    for folder in _folders():
        contents = _contents(folder)
        names = contents.test_jobs if command == "test" else contents.predict_jobs
        jobs += [_import_class(folder, name) for name in names]
    return jobs


def task_options(command: Command) -> list[CommandOption]:
    """Returns the options that the tasks add to `test` or `predict`. One that several tasks share is listed once."""
    options: list[CommandOption] = []
    for contents in map(_contents, _folders()):
        options += contents.test_options if command == "test" else contents.predict_options
    return list(dict.fromkeys(options))


def input_files(command: Command, values: Mapping[str, Any]) -> list[str]:
    """Returns the files that these values of the tasks' options name as inputs."""
    files: list[str] = []
    for option in task_options(command):
        if option.is_input_file and (value := values.get(option.name)):
            files += value if option.multiple else [value]
    return files


def flag_of(keyword: str) -> str:
    """Returns the command-line flag for a Python keyword, such as --max-length for max_length."""
    return "--" + keyword.replace("_", "-")


def _folders() -> list[str]:
    return [*TASKS.values(), *UNTRAINED_TASKS]


def _contents(folder: str) -> TaskContents:
    return import_module(folder).CONTENTS


def _import_class(folder: str, name: str) -> Any:
    return resolve_name(f"{folder}.{name}")
