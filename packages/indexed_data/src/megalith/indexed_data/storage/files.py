"""Reads ranges of a local file or of an object, through one interface."""

import ctypes
import functools
import mmap
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megalith.indexed_data.storage.object_cache import BLOCK_BYTES, Block, ObjectCache, object_key
from megalith.indexed_data.storage.urls import OUTAGE_SECONDS, ObjectInfo, Url

Ranges = Sequence[tuple[int, int]]
"""Pairs of a first byte and the byte after the last."""

# Only descriptors with lower numbers stay open, so that thousands of shards fit the usual limit of 1,024 files.
_KEPT_DESCRIPTORS = 256
_UNCACHED_BYTES = 1 << 20
_SECONDS_BETWEEN_CHECKS = 300


class LocalFile:
    """A file on a disk. While it stays open, it reads the same bytes even if another file takes its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = os.open(path, os.O_RDONLY)
        if self._descriptor < _KEPT_DESCRIPTORS:
            weakref.finalize(self, os.close, self._descriptor)
        else:
            os.close(self._descriptor)
            self._descriptor = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalFile, (self.path,)

    def info(self) -> ObjectInfo:
        """Returns the file's present size, and its time of change as the version."""
        status = self.path.stat() if self._descriptor is None else os.fstat(self._descriptor)
        return ObjectInfo(status.st_size, str(status.st_mtime_ns))

    def read(self, ranges: Ranges) -> list[bytes]:
        """Returns the bytes of each range. One that reaches beyond the file's end comes back short."""
        pieces = []
        with self._opened() as descriptor:
            for start, stop in ranges:
                data = os.pread(descriptor, stop - start, start)
                # One call may return less than was asked for.
                while len(data) < stop - start and (
                    more := os.pread(descriptor, stop - start - len(data), start + len(data))
                ):
                    data += more
                pieces.append(data)
        return pieces

    def mapped(self) -> np.ndarray:
        """Returns a read-only view of the file's bytes. Unlike Python's `mmap`, it keeps no descriptor open."""
        with self._opened() as descriptor:
            if not (size := os.fstat(descriptor).st_size):  # An empty file cannot be mapped.
                return np.frombuffer(b"", np.uint8)
            address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.path))
        return np.asarray(_Mapping(address, size))

    @contextmanager
    def _opened(self) -> Iterator[int]:
        """Yields the descriptor that is kept open, or else opens the file for the length of the context."""
        if self._descriptor is not None:
            yield self._descriptor
        else:
            with self.path.open("rb", buffering=0) as file:
                yield file.fileno()


class _Mapping:
    """Owns mapped memory for the arrays that view it, and unmaps it when the last of them is gone."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        # At exit a loader's thread may still be reading it.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


@functools.cache
def _libc() -> ctypes.CDLL:
    """Returns the C library, with the signatures of `mmap` and `munmap` declared."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class RemoteFile:
    """An object that is read by ranges, through a cache. Reading outlasts an outage of the store."""

    def __init__(self, url: Url, info: ObjectInfo, cache: ObjectCache) -> None:
        self._url, self._cache = replace(url, patience=OUTAGE_SECONDS), cache
        self._info, self._asked, self._key = info, time.time(), object_key(url, info)

    def info(self) -> ObjectInfo:
        """Returns the object's size and version. It asks the store only every few minutes."""
        if abs(time.time() - self._asked) > _SECONDS_BETWEEN_CHECKS:
            self._info, self._asked = self._url.info() or ObjectInfo(0, ""), time.time()
            self._key = object_key(self._url, self._info)
        return self._info

    def prefetch(self, ranges: Ranges) -> None:
        """Starts to fetch these ranges into the cache, and does not wait for them."""
        self._cache.prefetch(self._blocks(ranges))

    def read(self, ranges: Ranges) -> list[bytes]:
        """Returns the bytes of each range. A long one is part of a pass over the object, and bypasses the cache."""
        blocks = self._cache.get(self._blocks(ranges))
        pieces = []
        for start, stop in ranges:
            if stop - start >= _UNCACHED_BYTES:
                pieces.append(self._url.read(start, stop))
            else:
                data = b"".join(blocks[number] for number in self._block_numbers(start, stop))
                pieces.append(data[start % BLOCK_BYTES :][: stop - start])
        return pieces

    def _blocks(self, ranges: Ranges) -> list[Block]:
        """Returns the blocks that the short ones of these ranges touch."""
        short = ((start, stop) for start, stop in ranges if stop - start < _UNCACHED_BYTES)
        numbers = dict.fromkeys(number for one in short for number in self._block_numbers(*one))
        size = self._info.size
        return [Block(self._url, self._key, n, min(BLOCK_BYTES, size - n * BLOCK_BYTES)) for n in numbers]

    def _block_numbers(self, start: int, stop: int) -> range:
        stop = min(stop, self._info.size)
        return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)) if stop > start else range(0)
