"""Writes that are complete or absent, and versioned JSON."""

import json
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalith.train.errors import TrainError


class DamagedError(TrainError):
    """A file of ours is not as it was written."""


def hidden_twin(path: Path, purpose: str) -> Path:
    """A name beside `path` that no reader takes for the real thing."""
    return path.with_name(f".{path.name}.{purpose}")


def write_text(path: Path, text: str) -> None:
    """Replaces a file in one step."""
    draft = hidden_twin(path, "partial")
    draft.write_text(text, encoding="utf-8")
    _sync(draft)
    draft.replace(path)


def publish(draft: Path, folder: Path) -> None:
    """Puts a finished folder in place, once its content has reached the disk."""
    for path in (*draft.rglob("*"), draft):
        _sync(path)
    remove(folder)
    draft.rename(folder)
    _sync(folder.parent)


def remove(folder: Path) -> None:
    """Deletes a folder, hiding it first so that a half-deleted one is never seen."""
    if folder.exists():
        doomed = hidden_twin(folder, "deleted")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def json_safe(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no infinity or NaN, so they become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


def write_json(path: Path, version: int, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=1) + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """The content that `write_json` was given."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content.pop("format_version") > version
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{path} is damaged ({error}); restore it, or move {path.parent} away.") from error
    if is_newer:
        raise TrainError(f"{path} was written by a newer Megalith; upgrade to read it.")
    return content


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
