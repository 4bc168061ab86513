"""Keeps what was made from users' files, such as tokenized examples, in a cache on disk.

Records are read one at a time and never mapped, so a process's memory does not grow with the file.
"""

import array
import fcntl
import hashlib
import io
import json
import os
import shutil
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from megalith.indexed_data._common.atomic import replacing
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.paths import StrPath, user_cache

_VERSION = 1
_SMALLEST_CACHED = 1 << 22  # Bytes of input. Less is tokenized in a second or two, and stays in memory.
_UNUSED_SECONDS = 7 * 24 * 3600
_PREFIX = "examples-"
_VALUES, _OFFSETS, _FACTS = "values.bin", "offsets.bin", "facts.json"


class RecordWriter:
    """Writes records, each a few int32 arrays. A record is stored as their number, their lengths and their values."""

    def __init__(self, values: BinaryIO, offsets: BinaryIO) -> None:
        self._values, self._offsets, self._end = values, offsets, 0
        self.count = 0
        offsets.write(bytes(8))

    def add(self, *rows: np.ndarray) -> None:
        """Appends one record, which consists of these arrays."""
        self._end += self._values.write(array.array("i", [len(rows), *map(len, rows)]))
        for row in rows:
            self._end += self._values.write(row.astype(np.int32, copy=False).tobytes())
        self._offsets.write(array.array("q", [self._end]))
        self.count += 1


class Records:
    """The records that a `RecordWriter` wrote, by number, and `facts` about them as plain data.

    Pickling records that are in the cache sends only their path.
    """

    def __init__(self, source: Path | tuple[bytes, bytes, str]) -> None:
        self._source = source
        if isinstance(source, Path):
            self._parts: list[Any] = [os.open(source / name, os.O_RDONLY) for name in (_VALUES, _OFFSETS)]
            for descriptor in self._parts:
                weakref.finalize(self, os.close, descriptor)
            sizes, facts = [os.fstat(part).st_size for part in self._parts], (source / _FACTS).read_text()
        else:
            *self._parts, facts = source
            sizes = [len(part) for part in self._parts]
        self.facts: dict[str, Any] = json.loads(facts)
        self._count = sizes[1] // 8 - 1
        if self._count < 0 or self._offsets(self._count, 1)[0] != sizes[0]:
            raise ValueError("the records are cut short")

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self._source,)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> list[np.ndarray]:
        """Returns a record's int32 arrays. It is stored as their number, their lengths, and then their values."""
        if not 0 <= number < self._count:
            raise IndexError(f"record {number} was asked of {self._count} records")
        start, end = self._offsets(number, 2).tolist()
        values = np.frombuffer(self._read(0, start, end - start), np.int32)
        first = 1 + int(values[0])
        return [
            values[start:end] for start, end in pairwise(accumulate(values[1:first].tolist(), initial=first))
        ]

    def lengths(self) -> np.ndarray:
        """Returns the length of each record's row, for records that have one row each."""
        return (np.diff(self._offsets(0, self._count + 1)) // 4 - 2).astype(np.int32)

    def _offsets(self, first: int, count: int) -> np.ndarray:
        return np.frombuffer(self._read(1, 8 * int(first), 8 * count), np.int64)

    def _read(self, part: int, start: int, size: int) -> bytes:
        """Returns some bytes of the values, which are part 0, or of the offsets, which are part 1."""
        source = self._parts[part]
        return source[start : start + size] if isinstance(source, bytes) else os.pread(source, size, start)


def cached_records(
    build: Callable[[RecordWriter], Mapping[str, Any]],
    files: Sequence[StrPath],
    key: Callable[[], object],
    cache_dir: StrPath | None = None,
) -> Records:
    """Returns the records that `build` writes and the facts that it returns, from the cache if they are there.

    The files' content and the `repr` of `key()` must decide them. Of processes that ask at once, one builds and the
    others wait. Entries that have not been used for a week are deleted.
    """
    paths = [Path(file).expanduser() for file in files]
    if not all(map(os.path.isfile, paths)) or sum(path.stat().st_size for path in paths) < _SMALLEST_CACHED:
        values, offsets = io.BytesIO(), io.BytesIO()
        facts = build(RecordWriter(values, offsets))
        return Records((values.getvalue(), offsets.getvalue(), json.dumps(facts)))

    folder = user_cache("examples") if cache_dir is None else Path(cache_dir).expanduser().absolute()
    description = repr((_VERSION, [(str(path), _content_digest(path)) for path in paths], key()))
    entry = folder / f"{_PREFIX}{hashlib.sha256(description.encode(errors='replace')).hexdigest()[:32]}"
    if (records := _load(entry)) is not None:
        return records
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with entry.with_suffix(".lock").open("w") as lock:
            with suppress(OSError):  # Some network file systems have no locks. Then each process builds.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if _load(entry) is None:
                _remove_unused(folder)
                _store(entry, build)
        return Records(entry)
    except OSError as error:
        raise DataError(
            f"The examples of {files[0]} cannot be kept in {folder} ({error.strerror or error}). Give "
            "`data.cache_dir`, or XDG_CACHE_HOME, a folder that has room."
        ) from error


def _load(entry: Path) -> Records | None:
    """Returns an entry's records and marks it as used, or returns None if it is absent or damaged."""
    try:
        records = Records(entry)
    except (OSError, ValueError):
        return None
    with suppress(OSError):
        os.utime(entry)
    return records


def _store(entry: Path, build: Callable[[RecordWriter], Mapping[str, Any]]) -> None:
    """Builds a cache entry, which appears only once it is complete."""
    shutil.rmtree(entry, ignore_errors=True)
    try:
        with replacing(entry) as draft:
            draft.mkdir(0o700)  # The ids spell the user's text.
            (draft / ".gitignore").write_text("*\n")
            with (draft / _VALUES).open("wb") as values, (draft / _OFFSETS).open("wb") as offsets:
                facts = build(RecordWriter(values, offsets))
            (draft / _FACTS).write_text(json.dumps(facts))
    except OSError:
        if _load(entry) is None:  # Otherwise another process was first, with the same content.
            raise


def _remove_unused(folder: Path) -> None:
    """Removes old entries with their locks, and the drafts of processes that were killed."""
    for path in (*folder.glob(f"{_PREFIX}{'[0-9a-f]' * 32}*"), *folder.glob(f".{_PREFIX}*.partial")):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _content_digest(path: Path) -> str:
    status = path.stat()
    return _digest(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=64)
def _digest(path: Path, *status: int) -> str:
    """Returns the SHA-256 of a file, which is read again only if its `status` has changed."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
