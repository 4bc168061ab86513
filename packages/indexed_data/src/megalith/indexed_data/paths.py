"""The type of a path, the files that a user's names and patterns stand for, and the user's cache folder."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from megalith.indexed_data._common.urls import check_local
from megalith.indexed_data.errors import DataError

StrPath = str | os.PathLike[str]


def find_files(inputs: StrPath | Iterable[StrPath]) -> list[Path]:
    """Returns the files that these names and glob patterns stand for, each pattern's in sorted order."""
    patterns = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [path for pattern in patterns for path in _expand(pattern)]


def matching_files(pattern: StrPath) -> list[Path]:
    """Returns the files that match a glob pattern, in sorted order."""
    matches = sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True))  # noqa: PTH207 (it may be absolute)
    return [match for match in map(Path, matches) if not match.is_dir()]


def user_cache(name: str) -> Path:
    """Returns the folder of that name in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "megalith" / name


def _expand(pattern: StrPath) -> list[Path]:
    """Returns the file of that name, or those that match it as a pattern. Raises for a folder, or if there are none."""
    check_local(pattern, "A file of this kind", DataError)
    path = Path(pattern).expanduser()
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name its files with a pattern, such as '{path}/*.jsonl'.")
    if files := [path] if path.exists() else matching_files(path):
        return files
    raise DataError(f"{pattern}: there is no such file, and none matches it as a pattern.")
