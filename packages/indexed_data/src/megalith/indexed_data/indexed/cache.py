"""Keeps sample indices on disk, under a name that depends on everything that shapes them."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from megalith.indexed_data._common.atomic import replacing
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.paths import StrPath, user_cache
from megalith.indexed_data.storage.files import LocalFile

logger = logging.getLogger(__name__)

_VERSION = 1  # Part of every key, so that releases which build different indices never share them.

MANY_SHARDS = 16

Arrays = dict[str, np.ndarray]
T = TypeVar("T")


class CachedArrays:
    """Holds named arrays that are mapped from a folder of .npy files. Pickling sends the path, not the data."""

    def __init__(self, arrays: Arrays, entry: Path | None) -> None:
        self._arrays, self._entry = arrays, entry

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __reduce__(self) -> tuple[Callable[..., "CachedArrays"], tuple[Any, ...]]:
        if self._entry is None:
            return CachedArrays, (self._arrays, None)
        return _load, (self._entry, list(self._arrays))


def cached(
    build: Callable[[], Sequence[np.ndarray]],
    names: Sequence[str],
    *,
    label: str,
    key: Mapping[str, object],
    cache_dir: StrPath | None,
    beside: Path | None,
    smallest: int = 0,
) -> CachedArrays:
    """Returns the arrays that `build` returns, from the cache if they are there. `key` must decide them.

    Without a `cache_dir` they are kept in the folder `beside`, or failing that in the user's cache.
    Processes may build at the same time: the first to finish wins, and the others use its files.
    Arrays of fewer than `smallest` bytes are not stored.
    """
    description = json.dumps({"version": _VERSION, **key}, sort_keys=True, default=repr)
    name = f"{label}-{hashlib.sha256(description.encode()).hexdigest()[:20]}"
    folders = _default_folders(beside) if cache_dir is None else [Path(cache_dir).expanduser().absolute()]
    for folder in folders:
        try:
            return _load(folder / name, names)
        except (FileNotFoundError, ValueError, EOFError):
            _remove_if_damaged(folder / name, names)
        except OSError:
            continue

    arrays = dict(zip(names, build(), strict=True))
    if sum(array.nbytes for array in arrays.values()) < smallest:
        return CachedArrays(arrays, None)
    for folder in folders:
        try:
            _store(folder / name, arrays, description)
            return _load(folder / name, names)
        except (OSError, ValueError, EOFError) as error:
            problem = f"{folder}: the sample indices cannot be kept here ({error})."
    if cache_dir is not None:
        raise DataError(f"{problem} Choose a `cache_dir` that can be written to.")
    logger.warning("%s They will be built again at each start.", problem)
    return CachedArrays(arrays, None)


def build_each(builders: Sequence[Callable[[], T]]) -> list[T]:
    """Returns what each function builds. Those of many shards run on several threads, since they wait for the disk."""
    if len(builders) <= MANY_SHARDS:
        return [build() for build in builders]
    with ThreadPoolExecutor(MANY_SHARDS) as threads:
        return list(threads.map(lambda build: build(), builders))


def _default_folders(beside: Path | None) -> list[Path]:
    user = user_cache("indices")
    return [beside / "megalith-indices", user] if beside else [user]


def _load(entry: Path, names: Sequence[str]) -> CachedArrays:
    return CachedArrays({name: map_array(entry / f"{name}.npy") for name in names}, entry)


def map_array(path: Path) -> np.ndarray:
    """Returns a read-only view of the array in an .npy file. It keeps no descriptor open, as NumPy's would."""
    view = np.lib.format.open_memmap(path, "r")
    data = LocalFile(path).mapped()[view.offset :]
    return np.frombuffer(data, view.dtype, view.size).reshape(view.shape)


def _remove_if_damaged(entry: Path, names: Sequence[str]) -> None:
    """Deletes a cache entry that exists but cannot be loaded."""
    # An entry appears whole, so one that exists and still fails to load is not another process at work.
    if entry.exists():
        try:
            _load(entry, names)
        except (OSError, ValueError, EOFError):
            logger.warning("%s is damaged and will be built again.", entry)
            shutil.rmtree(entry, ignore_errors=True)


def _store(entry: Path, arrays: Arrays, description: str) -> None:
    """Writes a cache entry in one step, unless another process has just written it."""
    try:
        with replacing(entry) as temporary:
            temporary.mkdir()
            (temporary / ".gitignore").write_text("*\n")
            (temporary / "key.json").write_text(description + "\n")
            for name, array in arrays.items():
                np.save(temporary / f"{name}.npy", array)
    except OSError:
        if not entry.is_dir():  # Otherwise another process was first, with the same content.
            raise
