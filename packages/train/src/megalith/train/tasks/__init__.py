"""The built-in tasks, by their `data.kind`. Each is imported when a run first needs it."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megalith.train.interfaces.task import Task

_CLASSES = {
    "indexed": "pretraining.task:PretrainingTask",
    "hdf5": "hdf5.task:Hdf5Task",
    "pairs": "pairs.task:PairTask",
    "classification": "classification.task:ClassificationTask",
    "tagging": "tagging.task:TaggingTask",
    "spans": "spans.task:SpanTask",
    "chat": "chat.task:ChatTask",
}


def _make(path: str) -> "Task":
    return resolve_name(f"{__name__}.{path}")()


TASKS: dict[str, Callable[[], "Task"]] = {kind: partial(_make, path) for kind, path in _CLASSES.items()}
