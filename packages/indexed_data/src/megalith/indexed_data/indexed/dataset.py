"""Reads a .bin/.idx dataset."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.cache import MANY_SHARDS, CachedArrays, cached
from megalith.indexed_data.indexed.dataset_files import DatasetFiles
from megalith.indexed_data.indexed.finding import find_prefix
from megalith.indexed_data.indexed.index_file import REMAKE_ADVICE, check_index, read_index
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord, read_record, record_path
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.storage.files import LocalFile, Ranges, RemoteFile
from megalith.indexed_data.storage.object_cache import ObjectCache

CUT_ARRAYS = ("lengths", "offsets", "document_index")
_FORMAT_OF_IMPL = {"infer": None, "mmap": "mmap", "lazy": "lazy", "cached": "lazy"}
STARTUP_TOKENS = 1 << 22  # How many ids a source checks when it is made.
_REMOTE_STARTUP_TOKENS, _FEWEST_STARTUP_TOKENS = 1 << 16, 1 << 12
# Reading and writing a cache entry takes longer than building a small index, which matters among many shards.
_SMALLEST_CACHED_BYTES = 1 << 16


class IndexedDataset:
    """The sequences of token ids in `<prefix>.bin` and `<prefix>.idx`, as read-only arrays.

    The prefix may be a URL, such as s3://corpora/web_text_document. Tokens are then read through `object_cache`.
    `impl` is the format to expect: "mmap", the legacy "lazy" or "cached", or "infer" for either.
    With `mmap=False` tokens are read on demand instead of mapped, which suits some network disks.
    `warmup` reads the .bin file through once, to bring it into the system's cache.
    A pickled dataset holds the path, not the data.
    """

    def __init__(
        self,
        prefix: StrPath,
        *,
        impl: str = "infer",
        mmap: bool = True,
        warmup: bool = False,
        object_cache: ObjectCache | None = None,
    ) -> None:
        if impl not in _FORMAT_OF_IMPL:
            raise DataError(f"There is no data_impl {impl!r}. Use one of {', '.join(_FORMAT_OF_IMPL)}.")
        self.prefix = find_prefix(prefix)
        """The absolute `Path`, or the URL as a text."""
        self.files, self._mmap = DatasetFiles(self.prefix, object_cache), mmap
        self.shards = 1
        """How many datasets a run opens with this one. With many, it does less work at the start."""
        self._cuts: CachedArrays | None = None
        self._has_gaps = False
        self._map()
        if _FORMAT_OF_IMPL[impl] not in (None, self.format):
            raise DataError(
                f"{self.prefix}.idx is in the {self.format} format, but `impl` is {impl}. "
                f"Set it to {self.format} or infer."
            )
        check_index(f"{self.prefix}.idx", self._index)
        size, expected = self.files.tokens.info().size, self.num_tokens * self.dtype.itemsize
        if size != expected:
            state = "is truncated" if size < expected else "does not belong to its index"
            raise DataError(
                f"{self.prefix}.bin {state}: it has {size:,} bytes, "
                f"and the index describes {expected:,}. {REMAKE_ADVICE}"
            )
        if warmup and self.folder:
            for offset in range(0, size, 1 << 24):
                self.files.tokens.read([(offset, min(offset + (1 << 24), size))])

    def _map(self) -> None:
        """Maps the files. Any cuts replace the index's own sequences."""
        self._index = read_index(f"{self.prefix}.idx", self.files.index.mapped())
        if self._cuts is not None:
            arrays: dict[str, Any] = {name: self._cuts[name] for name in CUT_ARRAYS}
            self._index = dataclasses.replace(self._index, offsets_per_token=1, **arrays)
        self.format, self.dtype = self._index.format, self._index.dtype
        self.lengths = self._index.lengths
        self.document_index = self._index.document_index  # Document d is sequences [x[d], x[d + 1]).
        tokens = self.files.tokens
        self._bytes = tokens.mapped() if self._mmap and isinstance(tokens, LocalFile) else None

    def __getstate__(self) -> dict[str, Any]:
        names = ("prefix", "files", "shards", "_mmap", "_cuts", "_has_gaps")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.check_unchanged()
        self._map()

    def recut(self, cuts: CachedArrays) -> "IndexedDataset":
        """Returns a view of the same tokens with other `lengths`, `offsets` (in tokens) and `document_index`."""
        view = IndexedDataset.__new__(IndexedDataset)
        view.__setstate__(self.__getstate__() | {"_cuts": cuts})
        return view

    def select(self, documents: np.ndarray, *, by_sequence: bool = False) -> "IndexedDataset":
        """Returns a view that has only these documents, in rising order. With `by_sequence`, each sequence is one."""
        firsts = documents if by_sequence else self.document_index[documents]
        counts = np.ones_like(documents) if by_sequence else self.document_index[documents + 1] - firsts
        bounds = np.append(0, np.cumsum(counts))
        sequences = np.repeat(firsts - bounds[:-1], counts) + np.arange(bounds[-1])
        arrays = (self.lengths[sequences], self.starts(sequences), bounds)
        view = self.recut(CachedArrays(dict(zip(CUT_ARRAYS, arrays, strict=True)), None))
        view._has_gaps = True
        return view

    def check_unchanged(self) -> None:
        """Raises DataError if a file was overwritten, since reading its mapping could then kill the process."""
        self.files.check_unchanged()

    def cached(
        self,
        build: Callable[[], Sequence[np.ndarray]],
        names: Sequence[str],
        kind: str,
        key: Mapping[str, object],
        cache_dir: StrPath | None,
    ) -> CachedArrays:
        """Returns the arrays that `build` makes from this dataset's index and the settings in `key`, from a cache."""
        return cached(
            build,
            names,
            label=f"{self.name}-{kind}",
            key={"data": self.fingerprint, **key},
            cache_dir=cache_dir,
            beside=self.folder,
            smallest=_SMALLEST_CACHED_BYTES if self.shards > MANY_SHARDS else 0,
        )

    @property
    def checked_tokens(self) -> int:
        """Returns how many ids a source of samples checks when it is made. It checks the others as it reads them."""
        most = STARTUP_TOKENS if self.folder else _REMOTE_STARTUP_TOKENS
        return min(most, max(MANY_SHARDS * STARTUP_TOKENS // self.shards, _FEWEST_STARTUP_TOKENS))

    @property
    def name(self) -> str:
        """Returns the last part of the prefix."""
        return Path(self.prefix).name

    @property
    def folder(self) -> Path | None:
        """Returns the folder that holds the files, or None if they are in object storage."""
        return self.prefix.parent if isinstance(self.prefix, Path) else None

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
    def ends_no_documents(self) -> bool:
        """Returns whether each sequence is meant as a document, as by tools that never end one."""
        return self.num_documents == 1 and not self.name.endswith("_sentence")

    @property
    def num_tokens(self) -> int:
        """Returns the number of tokens in all sequences."""
        return self.count_tokens(range(len(self)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Returns a digest of the lengths and the document boundaries, on which sample indices depend."""
        digest = hashlib.sha256(str(len(self)).encode())
        digest.update(self.lengths.view(np.uint8).data)
        digest.update(self.document_index.view(np.uint8).data)
        if self._has_gaps:
            digest.update(self._index.offsets.view(np.uint8).data)
        return digest.hexdigest()

    @property
    def digest(self) -> str:
        """Returns a digest of the whole index and of samples of the tokens. A copy has the same one."""
        return hashlib.sha256((self.fingerprint + self.files.stamp).encode()).hexdigest()[:32]

    @functools.cached_property
    def tokenizer_record(self) -> TokenizerRecord | None:
        """Returns the record of the tokenizer that made the data, or None if it is absent or outdated."""
        copy = self.files.local_copy(path := record_path(self.prefix))
        return read_record(path, copy, self.files.stamp) if copy else None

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
        """Returns the positions from the first token of consecutive sequences to their last."""
        return range(self.starts(sequences[0]), self.ends(sequences[-1])) if sequences else range(0)

    def count_tokens(self, sequences: range) -> int:
        """Returns how many tokens consecutive sequences have."""
        if self._has_gaps:
            return int(self.lengths[sequences.start : sequences.stop].sum(dtype=np.int64))
        return len(self.token_range(sequences))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the tokens from `start` to `stop`, counted over all sequences laid end to end."""
        return self.read_ranges([(start, stop)])[0]

    def read_ranges(self, ranges: Ranges) -> list[np.ndarray]:
        """Returns what `read` does for each (start, stop). Object storage is asked for all of them at once."""
        in_bytes = self._in_bytes(ranges)
        if self._bytes is not None:
            return [self._bytes[first:last].view(self.dtype) for first, last in in_bytes]
        pieces = self.files.tokens.read(in_bytes)
        if sum(map(len, pieces)) < sum(last - first for first, last in in_bytes):
            raise self.files.changed()
        return [np.frombuffer(piece, self.dtype) for piece in pieces]

    def prefetch(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Starts to fetch these ranges of tokens from object storage, so that reading them will not wait."""
        if isinstance(tokens := self.files.tokens, RemoteFile):
            tokens.prefetch(self._in_bytes(list(zip(starts.tolist(), stops.tolist(), strict=True))))

    def _in_bytes(self, ranges: Ranges) -> Ranges:
        size = self.dtype.itemsize
        return [(int(start) * size, int(stop) * size) for start, stop in ranges]
