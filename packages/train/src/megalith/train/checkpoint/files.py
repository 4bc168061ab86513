"""Writes and reads JSON files that have a format version, and replaces, deletes or moves files safely."""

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
    """Reports that a file that Megalith wrote has been changed or cut short."""


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 text file, which appears whole or not at all."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def scratch_in(folder: Path) -> "tempfile.TemporaryDirectory[str]":
    """Returns a hidden temporary folder inside `folder`. If this run is killed, the next one removes it.

    A failure to delete it is ignored, because NFS keeps a deleted file, as .nfsXXXX, while any process has it open.
    """
    return tempfile.TemporaryDirectory(".partial", ".", folder, ignore_cleanup_errors=True)


def remove(folder: Path) -> None:
    """Deletes a folder, hiding it first so that a half-deleted one is never seen."""
    with scratch_in(folder.parent) as scratch:
        folder.rename(Path(scratch, folder.name))


def set_aside(run_dir: Path, paths: list[Path]) -> Path | None:
    """Moves these files of a run folder into a new run_<n>/ there. Returns that folder, or None if there were none."""
    if not paths:
        return None
    archive = next(path for n in itertools.count() if not (path := run_dir / f"run_{n}").exists())
    for path in paths:
        target = archive / path.relative_to(run_dir)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return archive


def json_safe(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the row with None in place of infinity and NaN, which JSON does not have."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


def write_json(path: Path, version: int, content: Mapping[str, Any]) -> None:
    """Writes the content as a JSON object that also has this `format_version`."""
    write_text(path, json.dumps({"format_version": version, **content}, indent=1) + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Returns the content that `write_json` was given. Raises if the file is damaged, or later than `version`."""
    return read_versioned_json(path, version)[1]


def read_versioned_json(path: Path, version: int) -> tuple[int, dict[str, Any]]:
    """Returns the file's own format version, and what `read_json` returns."""
    try:
        content = json.loads(path.read_bytes())
        stored_version = content.pop("format_version")
        is_newer = stored_version > version
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{path} is damaged ({error}); restore it, or move {path.parent} away.") from error
    if is_newer:
        raise TrainError(f"{path} was written by a newer Megalith; upgrade to read it.")
    return stored_version, content
