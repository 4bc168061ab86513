"""The type of a path, and the files that a user's names and patterns stand for."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from megalith.indexed_data.errors import DataError

StrPath = str | os.PathLike[str]


def find_files(inputs: StrPath | Iterable[StrPath]) -> list[Path]:
    """Returns the files that these names and glob patterns stand for, each pattern's in sorted order."""
    patterns = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [path for pattern in patterns for path in _expand(pattern)]


def _expand(pattern: StrPath) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name its files with a pattern, such as '{path}/*.jsonl'.")
    if path.exists():
        return [path]
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207 (it may be absolute)
    if files := [match for match in matches if not match.is_dir()]:
        return files
    raise DataError(f"{pattern}: there is no such file, and none matches it as a pattern.")
