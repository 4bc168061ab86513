"""Checkpoint folders: their record and names. Their tensors are in `tensors`."""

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
from megalith.train.checkpoint.files import DamagedError, read_json, write_json
from megalith.train.checkpoint.progress import Progress

FORMAT_VERSION = 3
"""Each is written as the lowest version that reads it right: 2 added frozen weights, and 3 phases of the data."""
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
    """As `Task.identity` gives it."""
    checksums: dict[str, str]
    """Of the folder's other files."""
    data: list[DataFile]
    trained_tokens: dict[str, int] = field(default_factory=dict)
    """For each dataset that the run has ever trained on, by digest, how far its training part has reached."""
    pretrained_settings: dict[str, Any] = field(default_factory=dict)
    """What `init_from` gave the model fields that a resume may change."""
    validation: str | None = None
    """A digest of the validation data, if there was any."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """The state of each that has any, by its name."""
    inputs: dict[str, list[str]] = field(default_factory=dict)
    """For each setting that names files, their checksums. A refused resume tells by them which file has changed."""

    @property
    def is_from_first_release(self) -> bool:
        return any(file.digest is None for file in self.data)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = read_json(path / RECORD, FORMAT_VERSION)
        if content.pop("own_checksum", None) != _content_checksum(content):
            raise DamagedError(f"{path / RECORD} is damaged (its checksum differs)")
        if "data" not in content:
            # The first release kept the data's sizes beside the tokenizer's fingerprint.
            sizes = content["identity"]
            content["identity"] = {"tokenizer": sizes.pop("tokenizer")}
            content["data"] = [DataFile(name, size, None) for name, size in sizes.items()]
        return _RECORDS.validate_python({**content, "path": path})

    def write_record(self, folder: Path) -> None:
        content = {name: value for name, value in asdict(self).items() if name != "path"}
        version = 3 if self.progress.has_phases else 2 if any("/" in name for name in self.checksums) else 1
        write_json(folder / RECORD, version, {**content, "own_checksum": _content_checksum(content)})

    def is_as_saved(self) -> bool:
        """False once a user has renamed or copied it, or put files in it. It is theirs then, and is not deleted."""
        name = checkpoint_name(self.config["checkpoint"]["name"], self.metrics)
        ours = {RECORD, *self.checksums, *(file.partition("/")[0] for file in self.checksums)}
        return self.path.name == name and all(
            str(p.relative_to(self.path)) in ours for p in self.path.rglob("*")
        )

    def damage(self, rank: int = 0, ranks: int = 1, *, tensors: bool = True) -> str | None:
        """Reads this rank's share of the files, and says what is wrong with the first that has changed."""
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
