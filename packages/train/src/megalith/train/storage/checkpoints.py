"""Checkpoint folders: their record, names and ranking. Their tensors are in `tensors`."""

import json
import re
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from megalith.train.config.run import CheckpointConfig
from megalith.train.progress import Progress
from megalith.train.storage.files import DamagedError, read_json, write_json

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
    identity: dict[str, str | None]
    """What tells the tokenizer and the data files from others."""
    checksums: dict[str, str]
    """Of the folder's other files."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = read_json(path / RECORD, FORMAT_VERSION)
        if content.pop("own_checksum", None) != _content_checksum(content):
            raise DamagedError(f"{path / RECORD} is damaged (its checksum differs)")
        return TypeAdapter(cls).validate_python({**content, "path": path})

    def write_record(self, folder: Path) -> None:
        content = {name: value for name, value in asdict(self).items() if name != "path"}
        write_json(folder / RECORD, FORMAT_VERSION, {**content, "own_checksum": _content_checksum(content)})

    def damage(self, rank: int = 0, ranks: int = 1) -> str | None:
        """Reads this rank's share of the files, and says what is wrong with the first that has changed."""
        for name in sorted(self.checksums)[rank::ranks]:
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if checksum(self.path / name) != self.checksums[name]:
                return f"{name} differs from its checksum"
        return None


def checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            value = zlib.crc32(chunk, value)
        return f"{file.tell()} bytes, crc32 {value:08x}"


def _content_checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """All that were once complete, whatever has happened to them since."""
    markers = (
        marker for name in (RECORD, ".metadata") for marker in run_dir.glob(f"checkpoints/[!.]*/{name}")
    )
    return sorted({marker.parent for marker in markers})


def list_checkpoints(run_dir: Path) -> list[Checkpoint]:
    """Those whose record can be read, oldest first."""
    found = []
    for folder in checkpoint_folders(run_dir):
        with suppress(DamagedError):
            found.append(Checkpoint.read(folder))
    return sorted(found, key=lambda checkpoint: checkpoint.progress.step)


def find_checkpoint(path: Path, damaged: Collection[Path] = ()) -> Checkpoint | None:
    """The checkpoint in this folder or, if it is a run folder, its newest, apart from any known to be damaged."""
    found = [Checkpoint.read(path)] if (path / RECORD).is_file() else list_checkpoints(path)
    return next((checkpoint for checkpoint in reversed(found) if checkpoint.path not in damaged), None)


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
