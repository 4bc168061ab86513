"""Finds the datasets that a prefix, a folder or a glob pattern names, on a disk or in object storage."""

import difflib
import glob
from pathlib import Path

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.index_file import REMAKE_ADVICE
from megalith.indexed_data.paths import StrPath, matching_files
from megalith.indexed_data.storage.urls import Url, is_url

_ENDINGS = (".bin", ".idx")


def find_datasets(given: StrPath) -> list[str]:
    """Returns the prefixes of the datasets in a folder, or of those that match a glob pattern, in sorted order.

    A pattern may match the prefixes, or the names of either of their files. Any other name comes back as it is.
    """
    name = str(given)
    if is_url(name) and name.count("/") == 2:
        name += "/"  # With .idx after it, the name of a bucket would be that of another.
    is_pattern = glob.has_magic(name)
    is_folder = not name.endswith(_ENDINGS) if is_url(name) else Path(name).expanduser().is_dir()
    if not (is_pattern or is_folder) or _exists(f"{name}.idx"):
        return [name]
    if is_pattern and not Path(name).is_dir():
        stem = name[: -len(".bin")] if name.endswith(_ENDINGS) else name
        files = _matches(f"{stem}.idx") or _matches(f"{name.rstrip('/')}/*.idx")
    else:
        files = _matches(f"{glob.escape(name.rstrip('/'))}/*.idx")
    if files:
        return [file.removesuffix(".idx") for file in files]
    if is_pattern:
        raise DataError(f"No .bin/.idx dataset matches {name}. `megalith preprocess` makes them from text.")
    return [name]


def find_prefix(given: StrPath) -> Path | str:
    """Returns a dataset's absolute prefix, or its URL. The name of either of its files is taken for the prefix.

    It raises if a local dataset does not exist.
    """
    name = str(given)
    if name.endswith(_ENDINGS) and not _exists(f"{name}.idx"):
        name = name[: -len(".bin")]
    if is_url(name):
        return name
    prefix = Path(name).expanduser()
    check_complete(prefix)
    return prefix.absolute()


def check_complete(prefix: Path | str) -> None:
    """Raises unless both of a dataset's files exist."""
    missing = [ending for ending in _ENDINGS if not _exists(f"{prefix}{ending}")]
    if len(missing) == 1:
        raise DataError(
            f"{prefix}{missing[0]} is missing, and a dataset needs both its files. {REMAKE_ADVICE}"
        )
    if missing:
        if is_url(prefix):
            Url(str(prefix)).check_bucket()
        raise DataError(
            f"There is no dataset at {prefix} (no {prefix}.bin and .idx). {_suggest(str(prefix))}"
        )


def _exists(name: str) -> bool:
    return Url(name).info() is not None if is_url(name) else Path(name).expanduser().is_file()


def _matches(pattern: str) -> list[str]:
    return list(Url(pattern).matches()) if is_url(pattern) else list(map(str, matching_files(pattern)))


def _suggest(prefix: str) -> str:
    """Returns advice for a prefix that names no dataset, with any similar prefixes in its folder."""
    start = f"{prefix}/" if Path(prefix).is_dir() else prefix
    folder, slash, name = start.rpartition("/")
    present = [Path(file).stem for file in _matches(f"{glob.escape(folder)}{slash}*.idx")]
    near = [stem for stem in present if stem.startswith(name)] or difflib.get_close_matches(name, present)
    if near:
        return f"Did you mean {' or '.join(folder + slash + stem for stem in near[:4])}?"
    return "Give the files' path without .bin or .idx; `megalith preprocess` makes them from text."
