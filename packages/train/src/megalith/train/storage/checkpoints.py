"""Checkpoint folders: their record, names and ranking. Their tensors are in `tensors`."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megalith.train.config.run import CheckpointConfig
from megalith.train.errors import TrainError
from megalith.train.progress import Progress
from megalith.train.storage.files import read_json, write_json

FORMAT_VERSION = 1
RECORD = "checkpoint.json"

_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}(?:\.\d{1,2})?[dfeg]))?\}")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    metrics: dict[str, Any]
    """What was logged at that step."""
    config: dict[str, Any]
    """The run's resolved config, as plain data."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            return TypeAdapter(cls).validate_python(
                {**read_json(path / RECORD, FORMAT_VERSION), "path": path}
            )
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise TrainError(
                f"{path / RECORD} is damaged at {place}; restore it, or move {path} away."
            ) from error

    def write_record(self, folder: Path) -> None:
        content = {"progress": asdict(self.progress), "metrics": self.metrics, "config": self.config}
        write_json(folder / RECORD, FORMAT_VERSION, content)


def list_checkpoints(run_dir: Path) -> list[Checkpoint]:
    """A run's complete checkpoints, oldest first."""
    found = (Checkpoint.read(record.parent) for record in run_dir.glob(f"checkpoints/[!.]*/{RECORD}"))
    return sorted(found, key=lambda checkpoint: checkpoint.progress.step)


def find_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint in this folder or, if it is a run folder, its newest."""
    if (path / RECORD).is_file():
        return Checkpoint.read(path)
    return next(reversed(list_checkpoints(path)), None)


def checkpoint_name(template: str, values: Mapping[str, Any]) -> str:
    """Lightning's rule: {x:.2f} becomes x=1.23. The step is always in the name, to keep names apart."""

    def fill(match: re.Match[str]) -> str:
        name, form = match.groups()
        value = values.get(name)
        if not isinstance(value, int | float):
            return f"{name}=none"
        return f"{name}={format(round(value) if form and form[-1] == 'd' else value, form or '')}"

    has_step = any(match[1] == "step" for match in _PLACEHOLDER.finditer(template))
    return _PLACEHOLDER.sub(fill, template if has_step else template + "-{step}")


def best_first(checkpoints: list[Checkpoint], config: CheckpointConfig) -> list[Checkpoint]:
    """By the monitored value, and then by recency. Those that lack the value come last."""

    def merit(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        value = checkpoint.metrics.get(config.monitor)
        signed = (value or 0) * (1 if config.mode == "max" else -1)
        return value is not None, signed, checkpoint.progress.step

    return sorted(checkpoints, key=merit, reverse=True)


def surplus(checkpoints: list[Checkpoint], config: CheckpointConfig) -> list[Checkpoint]:
    """Those that are neither the newest nor among the best. `checkpoints` is oldest first."""
    if config.keep < 0:
        return []
    return [old for old in best_first(checkpoints, config)[config.keep :] if old is not checkpoints[-1]]
