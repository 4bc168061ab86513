"""Reads a .bin/.idx dataset."""

import dataclasses
import functools
import hashlib
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.cache import CachedArrays
from megalith.indexed_data.indexed.index_file import (
    REMAKE_ADVICE,
    check_index,
    find_prefix,
    map_file,
    read_index,
)
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord, read_record, record_path, stamp_of
from megalith.indexed_data.paths import StrPath

CUT_ARRAYS = ("lengths", "offsets", "document_index")
_FORMAT_OF_IMPL = {"infer": None, "mmap": "mmap", "lazy": "lazy", "cached": "lazy"}


class IndexedDataset:
    """The sequences of token ids in `<prefix>.bin` and `<prefix>.idx`, as read-only arrays.

    `impl` is the format to expect: "mmap", the legacy "lazy" or "cached", or "infer" for either.
    With `mmap=False` tokens are read on demand instead of mapped, which suits some network disks.
    `warmup` reads the .bin file through once, to bring it into the system's cache.
    A pickled dataset holds the path, not the data.
    """

    def __init__(
        self, prefix: StrPath, *, impl: str = "infer", mmap: bool = True, warmup: bool = False
    ) -> None:
        if impl not in _FORMAT_OF_IMPL:
            raise DataError(f"There is no data_impl {impl!r}. Use one of {', '.join(_FORMAT_OF_IMPL)}.")
        self.prefix = find_prefix(prefix).absolute()
        self._mmap = mmap
        self._open(None)
        if _FORMAT_OF_IMPL[impl] not in (None, self.format):
            raise DataError(
                f"{self.prefix}.idx is in the {self.format} format, but `impl` is {impl}. "
                f"Set it to {self.format} or infer."
            )
        check_index(Path(f"{self.prefix}.idx"), self._index)
        expected = self.num_tokens * self.dtype.itemsize
        if self._size != expected:
            state = "is truncated" if self._size < expected else "does not belong to its index"
            raise DataError(
                f"{self.prefix}.bin {state}: it has {self._size:,} bytes, "
                f"and the index describes {expected:,}. {REMAKE_ADVICE}"
            )
        if warmup:
            for offset in range(0, self._size, 1 << 24):
                os.pread(self._descriptor, 1 << 24, offset)

    def _open(self, cuts: CachedArrays | None) -> None:
        """Opens and maps both files. `cuts` replaces the index's own sequences, as for `recut`."""
        self._index, self._cuts = read_index(Path(f"{self.prefix}.idx")), cuts
        if cuts is not None:
            arrays: dict[str, Any] = {name: cuts[name] for name in CUT_ARRAYS}
            self._index = dataclasses.replace(self._index, offsets_per_token=1, **arrays)
        self.format, self.dtype = self._index.format, self._index.dtype
        self.lengths = self._index.lengths
        self.document_index = self._index.document_index  # Document d is sequences [x[d], x[d + 1]).
        self._descriptors = []
        for ending in ("idx", "bin"):
            self._descriptors.append(os.open(f"{self.prefix}.{ending}", os.O_RDONLY))
            weakref.finalize(self, os.close, self._descriptors[-1])
        self._descriptor, self._status = self._descriptors[1], self._sizes_and_times()
        self._size, self._stamp = self._status[1][0], stamp_of(self._descriptors)
        self._bytes = map_file(Path(f"{self.prefix}.bin")) if self._mmap else None

    def __getstate__(self) -> dict[str, Any]:
        return {"prefix": self.prefix, "mmap": self._mmap, "stamp": self._stamp, "cuts": self._cuts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.prefix, self._mmap = state["prefix"], state["mmap"]
        self._open(state["cuts"])
        if self._stamp != state["stamp"]:
            raise self._changed()

    def recut(self, cuts: CachedArrays) -> "IndexedDataset":
        """Returns a view of the same tokens with other `lengths`, `offsets` (in tokens) and `document_index`."""
        view = IndexedDataset.__new__(IndexedDataset)
        view.__setstate__(self.__getstate__() | {"cuts": cuts})
        return view

    def check_unchanged(self) -> None:
        """Raises DataError if a file was overwritten, since reading its mapping could then kill the process."""
        if (status := self._sizes_and_times()) != self._status:
            if stamp_of(self._descriptors) != self._stamp:
                raise self._changed()
            self._status = status  # Only touched, as people do to keep files on a scratch disk.

    def _sizes_and_times(self) -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(os.fstat, self._descriptors)]

    def _changed(self) -> DataError:
        """Returns the error for a dataset that changed while it was in use."""
        return DataError(
            f"{self.prefix}.bin or its .idx was truncated or changed while it was in use. Restore both files, "
            "and start again."
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        start = int(self.starts(sequence))
        return self.read(start, start + int(self.lengths[sequence]))

    @property
    def num_documents(self) -> int:
        """Returns the number of documents."""
        return len(self.document_index) - 1

    @property
    def num_tokens(self) -> int:
        """Returns the number of tokens in all sequences."""
        return self.token_range(range(len(self))).stop

    @functools.cached_property
    def fingerprint(self) -> str:
        """Returns a digest of the lengths and the document boundaries, on which sample indices depend."""
        digest = hashlib.sha256(str(len(self)).encode())
        digest.update(self.lengths.view(np.uint8).data)
        digest.update(self.document_index.view(np.uint8).data)
        return digest.hexdigest()

    @property
    def digest(self) -> str:
        """Returns a digest of the whole index and of samples of the tokens. A copy has the same one."""
        return hashlib.sha256((self.fingerprint + self._stamp).encode()).hexdigest()[:32]

    @functools.cached_property
    def tokenizer_record(self) -> TokenizerRecord | None:
        """Returns the record of the tokenizer that made the data, or None if it is absent or outdated."""
        return read_record(self.prefix, self._stamp)

    def check_tokenizer(self, fingerprint: str, behaviour: str | None = None) -> None:
        """Raises DataError if the data is known to come from a tokenizer with another fingerprint or behaviour."""
        record = self.tokenizer_record
        if record and (other := record.difference(fingerprint, behaviour)):
            raise DataError(
                f"{self.prefix} was made with another tokenizer: {other}. Name that as `--tokenizer`, or "
                f"preprocess the text again. If the two do share their ids, delete {record_path(self.prefix)}."
            )

    def starts(self, sequences: int | np.ndarray) -> np.ndarray:
        """Returns how many tokens precede each of these sequences."""
        return self._index.offsets[sequences] // self._index.offsets_per_token

    def ends(self, sequences: int | np.ndarray) -> np.ndarray:
        """Returns how many tokens there are up to the end of each of these sequences."""
        return self.starts(sequences) + self.lengths[sequences]

    def token_range(self, sequences: range) -> range:
        """Returns the positions of the tokens that consecutive sequences cover."""
        return range(self.starts(sequences[0]), self.ends(sequences[-1])) if sequences else range(0)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the tokens from `start` to `stop`, counted over all sequences laid end to end."""
        first, last = start * self.dtype.itemsize, stop * self.dtype.itemsize
        if self._bytes is not None:
            return self._bytes[first:last].view(self.dtype)
        data = b""
        while len(data) < last - first:  # One call may return less than was asked for.
            more = os.pread(self._descriptor, last - first - len(data), first + len(data))
            if not more:
                raise self._changed()
            data += more
        return np.frombuffer(data, self.dtype)
