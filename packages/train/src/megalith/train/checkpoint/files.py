"""Versioned JSON, and the ways in which a run folder's files are replaced, deleted or set aside."""

import itertools
import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalith.train._common.atomic import replacing
from megalith.train.errors import TrainError


class DamagedError(TrainError):
    """A file of ours is not as it was written."""


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def scratch_in(folder: Path) -> "tempfile.TemporaryDirectory[str]":
    """A folder that no reader sees, and that the next run removes if this one is killed.

    So it may stay: NFS keeps a deleted file, as .nfsXXXX, while any process has it open.
    """
    return tempfile.TemporaryDirectory(".partial", ".", folder, ignore_cleanup_errors=True)


def remove(folder: Path) -> None:
    """Deletes a folder, hiding it first so that a half-deleted one is never seen."""
    with scratch_in(folder.parent) as scratch:
        folder.rename(Path(scratch, folder.name))


def set_aside(run_dir: Path, paths: list[Path]) -> Path | None:
    """Moves these files of a run folder into a new run_<n>/ there, which it returns."""
    if not paths:
        return None
    archive = next(path for n in itertools.count() if not (path := run_dir / f"run_{n}").exists())
    for path in paths:
        target = archive / path.relative_to(run_dir)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return archive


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
