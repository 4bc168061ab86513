"""Keeps what was read from object storage on a local disk: blocks of large objects, and whole small ones."""

import hashlib
import os
import shutil
import struct
import threading
import time
import weakref
import zlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from megalith.indexed_data._common.atomic import replacing
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.paths import StrPath, user_cache
from megalith.indexed_data.storage.urls import ObjectInfo, OutageError, Url

# Shuffled documents are read one by one, so most of a larger block would be fetched in vain.
BLOCK_BYTES = 1 << 17
_HEADER = struct.Struct("<16sQI")  # The object's key, the block's number and the checksum of its bytes.
_SLOT_BYTES = _HEADER.size + BLOCK_BYTES
_REQUESTS_AT_ONCE = 32
_GIVEN_UP_SECONDS = 60.0
_BLOCKS_FILE = "blocks-v1"


class Block(NamedTuple):
    """One block of one version of an object."""

    url: Url
    key: bytes
    """The result of `object_key`."""
    number: int
    size: int


def object_key(url: Url, info: ObjectInfo) -> bytes:
    """Returns 16 bytes that identify this version of an object."""
    return hashlib.sha256(repr((url.text, *info)).encode()).digest()[:16]


class ObjectCache:
    """A local cache for datasets in object storage. Their tokens take at most `size` bytes of it.

    Each block has one slot in a single file, and a checksum. So the processes of a machine share the cache without
    locks, and a block that another has overwritten, or that a crash has torn, is fetched again. Index files are kept
    whole, and do not count toward the size.
    """

    def __init__(self, folder: StrPath | None = None, size: int = 16 * 10**9) -> None:
        self._folder = Path(folder).expanduser().absolute() if folder else user_cache("objects")
        self._size, self._slots = size, size // _SLOT_BYTES
        self._process: int | None = None
        self._starting = threading.Lock()
        self._outage: tuple[float, str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectCache, (self._folder, self._size)

    def local_copy(self, url: Url) -> Path | None:
        """Returns a local file with the object's present content, or None if there is no such object."""
        if (info := url.info()) is None:
            return None
        versions = self._folder / "files" / hashlib.sha256(url.text.encode()).hexdigest()[:32]
        copy = versions / object_key(url, info).hex() / url.text.rpartition("/")[2]
        if not (copy.exists() and copy.stat().st_size == info.size):
            with replacing(copy) as draft:
                url.download(draft)
            for older in versions.iterdir():
                if older != copy.parent:
                    shutil.rmtree(older, ignore_errors=True)
        return copy

    def prefetch(self, blocks: Iterable[Block]) -> None:
        """Starts to fetch those of the blocks that the cache lacks, and does not wait for them."""
        self._start()
        for block in blocks:
            if self._checksum_in(block, self._read_slot(block, _HEADER.size)) is None:
                self._fetching(block)

    def get(self, blocks: Iterable[Block]) -> dict[int, bytes]:
        """Returns the bytes of some blocks of one object, by their numbers. Those that it lacks are fetched at once."""
        self._start()
        found = {
            block.number: self._in_flight.get(block) or self._stored(block) or self._fetching(block)
            for block in blocks
        }
        return {number: one.result() if isinstance(one, Future) else one for number, one in found.items()}

    def _start(self) -> None:
        """Opens the file and the threads of this process. A forked process cannot use its parent's threads."""
        with self._starting:
            if self._process == os.getpid():
                return
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(self._folder / _BLOCKS_FILE, os.O_RDWR | os.O_CREAT, 0o600)
            except OSError as error:
                raise DataError(
                    f"{self._folder} cannot hold the cache of object storage ({error.strerror}). Choose another "
                    "`object_cache`."
                ) from error
            weakref.finalize(self, os.close, self._descriptor)
            if os.fstat(self._descriptor).st_size > self._size:
                os.ftruncate(self._descriptor, self._size)
            self._threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "object-storage")
            self._in_flight: dict[Block, Future[bytes]] = {}
            self._process = os.getpid()

    def _fetching(self, block: Block) -> Future[bytes]:
        """Returns the request for a block, and makes it unless one is under way."""
        if (request := self._in_flight.get(block)) is None:
            request = self._in_flight[block] = self._threads.submit(self._fetch, block)
            request.add_done_callback(lambda _: self._in_flight.pop(block, None))
        return request

    def _fetch(self, block: Block) -> bytes:
        """Downloads a block, and stores it if the disk has room.

        Once a request has given up on an outage, those that are queued fail at once. Each would otherwise wait as long
        again, and the process cannot end before them.
        """
        if self._outage and time.monotonic() - self._outage[0] < _GIVEN_UP_SECONDS:
            raise OutageError(self._outage[1])
        start = block.number * BLOCK_BYTES
        try:
            data = block.url.read(start, start + block.size)
        except OutageError as error:
            self._outage = time.monotonic(), str(error)
            raise
        if self._slots and len(data) == block.size:
            with suppress(OSError):
                header = _HEADER.pack(block.key, block.number, zlib.crc32(data))
                os.pwrite(self._descriptor, header + data, self._offset(block))
        return data

    def _stored(self, block: Block) -> bytes | None:
        """Returns the block's bytes if its slot holds them intact."""
        slot = self._read_slot(block, _HEADER.size + block.size)
        data = slot[_HEADER.size :]
        return data if self._checksum_in(block, slot) == zlib.crc32(data) else None

    def _checksum_in(self, block: Block, slot: bytes) -> int | None:
        """Returns the checksum in a slot's header, or None if the slot is not this block's."""
        if len(slot) < _HEADER.size:
            return None
        key, number, checksum = _HEADER.unpack_from(slot)
        return checksum if (key, number) == (block.key, block.number) else None

    def _read_slot(self, block: Block, size: int) -> bytes:
        return os.pread(self._descriptor, size, self._offset(block)) if self._slots else b""

    def _offset(self, block: Block) -> int:
        # An object's blocks take consecutive slots, so one that fits never displaces itself.
        return (int.from_bytes(block.key) + block.number) % self._slots * _SLOT_BYTES
