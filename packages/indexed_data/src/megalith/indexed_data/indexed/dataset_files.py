"""The open files of one dataset, and the stamp by which a change to them is noticed."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.finding import check_complete
from megalith.indexed_data.storage.files import LocalFile, RemoteFile
from megalith.indexed_data.storage.object_cache import ObjectCache
from megalith.indexed_data.storage.urls import Url

_STAMP_WINDOWS, _STAMP_WINDOW_BYTES = 16, 1 << 16


class DatasetFiles:
    """Holds a dataset's .idx and .bin. If the prefix is a URL, the index is a local copy. It can be pickled."""

    def __init__(self, prefix: Path | str, cache: ObjectCache | None = None) -> None:
        self.prefix = prefix
        self._cache = (cache or ObjectCache()) if isinstance(prefix, str) else None
        index, tokens = self.local_copy(f"{prefix}.idx"), Url(f"{prefix}.bin")
        info = tokens.info() if self._cache else None
        if index is None or (self._cache and info is None):
            check_complete(prefix)
        self.index = LocalFile(index or Path(f"{prefix}.idx"))
        self.tokens = (
            RemoteFile(tokens, info, self._cache) if info and self._cache else LocalFile(Path(tokens.text))
        )
        self._status = self.index.info(), self.tokens.info()
        self.stamp = _stamp_of([self.index, self.tokens])
        """A digest of both files' sizes and of samples of their bytes. Unlike a time, it survives copying."""

    def local_copy(self, name: str) -> Path | None:
        """Returns the local path of one of the dataset's smaller files, or None if it does not exist."""
        if self._cache:
            return self._cache.local_copy(Url(name))
        return Path(name) if Path(name).exists() else None

    def check_unchanged(self) -> None:
        """Raises DataError if a file was overwritten, since reading its mapping could then kill the process."""
        if (status := (self.index.info(), self.tokens.info())) != self._status:
            if _stamp_of([self.index, self.tokens]) != self.stamp:
                raise self.changed()
            self._status = status  # Only touched, as people do to keep files on a scratch disk.

    def changed(self) -> DataError:
        """Returns the error for a dataset that changed while it was in use."""
        return DataError(
            f"{self.prefix}.bin or its .idx was truncated or changed while it was in use. Restore both files, "
            "and start again."
        )


def _stamp_of(files: Iterable[LocalFile | RemoteFile]) -> str:
    """Returns a digest of each file's size and of evenly spaced windows of its bytes."""
    digest = hashlib.sha256()
    for file in files:
        size = file.info().size
        digest.update(size.to_bytes(8, "little"))
        last_start = max(0, size - _STAMP_WINDOW_BYTES)
        starts = [last_start * window // (_STAMP_WINDOWS - 1) for window in range(_STAMP_WINDOWS)]
        for window in file.read([(start, start + _STAMP_WINDOW_BYTES) for start in starts]):
            digest.update(window)
    return digest.hexdigest()
