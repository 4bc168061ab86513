"""The built-in tasks, by their `data.kind`. Each is imported when a run first needs it."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

from megalith.train.extend.task import Task

_CLASSES = {
    "indexed": "pretraining:PretrainingTask",
    "hdf5": "hdf5:Hdf5Task",
    "pairs": "pairs:PairTask",
    "classification": "classification:ClassificationTask",
    "tagging": "tagging:TaggingTask",
    "spans": "spans:SpanTask",
    "chat": "chat:ChatTask",
}


def _make(path: str) -> Task:
    return resolve_name(f"{__name__}.{path}")()


TASKS: dict[str, Callable[[], Task]] = {kind: partial(_make, path) for kind, path in _CLASSES.items()}
