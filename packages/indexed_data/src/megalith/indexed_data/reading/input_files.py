"""The files of a corpus, on a disk or in object storage."""

import os
import stat
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple

from megalith.indexed_data._common.text_files import open_bytes
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.paths import StrPath, find_files
from megalith.indexed_data.storage.urls import Url, is_url


class InputFile(NamedTuple):
    """One file of a corpus."""

    name: str
    """Its path or URL."""
    size: int
    version: str | None
    """A text that changes with the file, or None for a pipe."""

    def open(self) -> AbstractContextManager[BinaryIO]:
        """Opens the file for reading bytes."""
        return Url(self.name).open(self.size) if is_url(self.name) else open_bytes(self.name)


def find_inputs(inputs: StrPath | Iterable[StrPath]) -> list[InputFile]:
    """Returns the files that these names, URLs and glob patterns stand for, each pattern's in sorted order."""
    files = []
    for pattern in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        if is_url(pattern):
            files += _objects(Url(str(pattern)))
            continue
        for path in find_files(pattern):
            status = path.stat()
            version = str(status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
            files.append(InputFile(str(path), status.st_size, version))
    return files


def _objects(url: Url) -> list[InputFile]:
    """Returns the object at that URL, or those that match it as a pattern. Raises if there are none."""
    if found := {url.text: info} if (info := url.info()) else url.matches():
        return [InputFile(name, *info) for name, info in found.items()]
    raise DataError(
        f"{url}: there is no such object, and none matches it as a pattern. Name a folder's files with a pattern, "
        "such as '.../*.jsonl'."
    )
