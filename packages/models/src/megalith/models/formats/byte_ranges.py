"""Files and members of archives as ranges of bytes, so that nothing is extracted to be read."""

import gzip
import io
import os
import shutil
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import ModelError


@dataclass(frozen=True)
class ByteRange:
    """Refers to a range of bytes in a file, which is read only on request."""

    name: str
    """For messages."""
    descriptor: Callable[[], int]
    """Opens the file anew, since a checkpoint can have more files than a process may hold open."""
    start: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "ByteRange":
        """Returns the range of a whole file."""
        return cls(str(path), partial(os.open, path, os.O_RDONLY), 0, path.stat().st_size)

    def part(self, start: int, size: int, name: str | None = None) -> "ByteRange":
        """Returns a range inside this one, or raises if it reaches beyond the end."""
        if min(start, size) < 0 or start + size > self.size:
            raise damaged(self.name, "it ends early")
        return ByteRange(name or self.name, self.descriptor, self.start + start, size)

    def read_into(self, buffer: Any) -> None:
        """Fills a buffer that has this range's size."""
        rest, descriptor = memoryview(buffer).cast("B"), self.descriptor()
        try:
            while rest:
                count = os.preadv(descriptor, [rest], self.start + self.size - len(rest))
                if not count:
                    raise damaged(self.name, "it ends early")
                rest = rest[count:]
        finally:
            os.close(descriptor)

    def read(self) -> bytes:
        content = bytearray(self.size)
        self.read_into(content)
        return bytes(content)

    def open(self) -> io.BufferedReader:
        """Returns a seekable stream of just these bytes."""
        return io.BufferedReader(_Window(self))


def damaged(name: str, cause: object) -> ModelError:
    """Returns the error for a file that is truncated or corrupt."""
    return ModelError(f"{name} is cut short or damaged ({' '.join(str(cause).split())}); copy it again")


def folder_members(folder: Path, levels: int = 2) -> dict[str, ByteRange]:
    """Returns the files in a folder, down to that many levels, by relative path."""
    paths = (path for level in range(levels) for path in folder.glob("*/" * level + "*"))
    return {path.relative_to(folder).as_posix(): ByteRange.of(path) for path in paths if path.is_file()}


def archive_members(path: Path) -> dict[str, ByteRange]:
    """Returns the regular files of a tar archive, plain or gzipped, by relative path. Links are not followed."""
    whole = ByteRange.of(path)
    try:
        if whole.part(0, 2).read() == b"\x1f\x8b":
            whole = _Gunzipped(path).region()
        with whole.open() as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            members = archive.getmembers()
            # Tarfile takes an archive that ends between two members for a whole one.
            whole.part(archive.offset, tarfile.BLOCKSIZE)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(whole.name, f"as a tar archive: {error}") from None
    regions = {}
    for member in members:
        name = PurePosixPath(member.name)
        if name.is_absolute() or ".." in name.parts:
            raise ModelError(
                f"{path} has a member, {member.name}, that points outside the archive. "
                "NeMo writes no such member; get the model from a source that you trust"
            )
        if member.isfile() and not member.issparse():
            regions[str(name)] = whole.part(member.offset_data, member.size, f"{name} in {path}")
    return regions


class _Gunzipped:
    """Decompresses a file into a nameless temporary one, since gzip cannot seek. It lasts while a range needs it."""

    def __init__(self, path: Path) -> None:
        self._name = str(path)
        with gzip.open(path) as source, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            self._size, self._descriptor = copy.tell(), os.dup(copy.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def region(self) -> ByteRange:
        return ByteRange(self._name, lambda: os.dup(self._descriptor), 0, self._size)


class _Window(io.RawIOBase):
    """Presents a `ByteRange` as a raw stream."""

    def __init__(self, region: ByteRange) -> None:
        self._region, self._position = region, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._region.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._region.size - self._position))
        if count:
            self._region.part(self._position, count).read_into(memoryview(buffer)[:count])
        self._position += count
        return count
