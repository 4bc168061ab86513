"""A checkpoint's record, checkpoint.json, and how checkpoints are named and found. `tensors` reads the weights."""

import json
import re
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from megalith.train.checkpoint.data_files import DataFile
from megalith.train.checkpoint.files import DamagedError, read_versioned_json, write_json
from megalith.train.checkpoint.progress import Progress
from megalith.train.migrations.checkpoints import upgrade_checkpoint

FORMAT_VERSION = 3
RECORD = "checkpoint.json"

_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}(?:\.\d{1,2})?[dfeg]))?\}")


@dataclass(frozen=True)
class Checkpoint:
    """Holds the record of one checkpoint: all that it stores apart from its tensors and its tokenizer."""

    path: Path
    progress: Progress
    metrics: dict[str, Any]
    """The values that were logged at its step."""
    config: dict[str, Any]
    """The run's resolved config, as nested plain data. A field that is newer than the checkpoint is absent."""
    identity: dict[str, str | None]
    """What the model's ids and labels mean, as `Task.identity` gives it."""
    checksums: dict[str, str]
    """The checksum of each other file in the folder, by its relative path."""
    data: list[DataFile]
    """The files that the run trains on."""
    trained_tokens: dict[str, int] = field(default_factory=dict)
    """For each dataset that the run has ever trained on, by its digest, the tokens in its training part."""
    pretrained_settings: dict[str, Any] = field(default_factory=dict)
    """The values that `init_from` gave the model fields that a resume may change, such as dropout."""
    validation: str | None = None
    """A digest of the validation data, if there was any."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """The state of each callback that has any, by the callback's name."""
    inputs: dict[str, list[str]] = field(default_factory=dict)
    """The checksums of the files that each setting names. A refused resume uses them to name the changed file."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Reads the record in a checkpoint's folder. Raises a `DamagedError` if it is not as it was written."""
        version, content = read_versioned_json(path / RECORD, FORMAT_VERSION)
        if content.pop("own_checksum", None) != _content_checksum(content):
            raise DamagedError(f"{path / RECORD} is damaged (its checksum differs)")
        return _RECORDS.validate_python({**upgrade_checkpoint(content, version), "path": path})

    def write_record(self, folder: Path) -> None:
        """Writes checkpoint.json into the folder, with a checksum of its own content."""
        content = {name: value for name, value in asdict(self).items() if name != "path"}
        write_json(folder / RECORD, FORMAT_VERSION, {**content, "own_checksum": _content_checksum(content)})

    def is_as_saved(self) -> bool:
        """Returns False once a user has renamed or copied the checkpoint, or put files in it.

        It is then never deleted.
        """
        name = checkpoint_name(self.config["checkpoint"]["name"], self.metrics)
        ours = {RECORD, *self.checksums, *(file.partition("/")[0] for file in self.checksums)}
        return self.path.name == name and all(
            str(p.relative_to(self.path)) in ours for p in self.path.rglob("*")
        )

    def damage(self, rank: int = 0, ranks: int = 1, *, tensors: bool = True) -> str | None:
        """Verifies one rank's share of the files, and returns what is wrong with the first damaged one, or None.

        Without `tensors`, it verifies only the small files.
        """
        for name in sorted(self.checksums)[rank::ranks]:
            if not tensors and name.endswith((".distcp", ".metadata")):
                continue
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if checksum(self.path / name) != self.checksums[name]:
                return f"{name} differs from its checksum"
        return None


_RECORDS = TypeAdapter(Checkpoint)


def checksum(path: Path) -> str:
    """Returns a file's size and CRC-32, as a text."""
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            value = zlib.crc32(chunk, value)
        return f"{file.tell()} bytes, crc32 {value:08x}"


def _content_checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """Returns the folder of every checkpoint of a run that was once complete, even if it has been damaged since."""
    markers = (
        marker for name in (RECORD, ".metadata") for marker in run_dir.glob(f"checkpoints/[!.]*/{name}")
    )
    return sorted({marker.parent for marker in markers})


def list_checkpoints(run_dir: Path) -> list[Checkpoint]:
    """Returns the checkpoints of a run whose records can be read, oldest first."""
    found = []
    for folder in checkpoint_folders(run_dir):
        with suppress(DamagedError):
            found.append(Checkpoint.read(folder))
    return sorted(found, key=lambda checkpoint: checkpoint.progress.step)


def find_checkpoint(path: Path, damaged: Collection[Path] = ()) -> Checkpoint | None:
    """Returns the checkpoint in this folder or, for a run folder, its newest one that is not in `damaged`."""
    found = [Checkpoint.read(path)] if (path / RECORD).is_file() else list_checkpoints(path)
    return next((checkpoint for checkpoint in reversed(found) if checkpoint.path not in damaged), None)


def checkpoint_name(template: str, values: Mapping[str, Any]) -> str:
    """Returns a checkpoint's folder name. As in Lightning, {x:.2f} in the template becomes x=1.23.

    The step is always part of the name, so that names never collide.
    """

    def fill(match: re.Match[str]) -> str:
        """Returns a placeholder as name=value in its format, or as name=none if there is no such number."""
        name, form = match.groups()
        value = values.get(name)
        if not isinstance(value, int | float):
            return f"{name}=none"
        return f"{name}={format(round(value) if form and form[-1] == 'd' else value, form or '')}"

    has_step = any(match[1] == "step" for match in _PLACEHOLDER.finditer(template))
    return _PLACEHOLDER.sub(fill, template if has_step else template + "-{step}")
