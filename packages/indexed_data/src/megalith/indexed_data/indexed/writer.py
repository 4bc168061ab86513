"""Writes Megatron's mmap format."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import IO, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megalith.indexed_data._common.atomic import replacing
from megalith.indexed_data._common.urls import check_local
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.dataset_files import DatasetFiles
from megalith.indexed_data.indexed.hashes_file import hash_documents, hashes_path, write_hashes
from megalith.indexed_data.indexed.layout import DTYPES, MMAP_HEADER, MMAP_MAGIC, VERSION
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord, record_path, write_record
from megalith.indexed_data.paths import StrPath

_UINT16_BELOW = 65500  # Megatron's threshold, a little under 2**16.


def output_path(prefix: StrPath) -> Path:
    """Returns the path of a prefix that is to be written. Raises if it is a URL or names a folder."""
    check_local(prefix, "A new dataset", DataError)
    if str(prefix).rpartition("/")[2] in ("", ".", ".."):
        raise DataError(f"The prefix '{prefix}' names no file. Add a name, as in {Path(prefix, 'corpus')}.")
    return Path(prefix).expanduser()


class IndexedDatasetWriter:
    """A context manager that writes `<prefix>.bin` and `<prefix>.idx` in constant memory.

    The files appear when the block ends without an error; until then, older ones are untouched.
    Without a `dtype`, tokens are uint16 if `vocab_size` is below 65,500, and int32 otherwise.
    A `tokenizer_record` is kept beside them, in `<prefix>.megalith.json`, and with it a hash of each document, in
    `<prefix>.hashes`. The unfinished files are beside them too, or in `drafts`, which must be on the same disk.
    """

    def __init__(
        self,
        prefix: StrPath,
        *,
        vocab_size: int | None = None,
        dtype: DTypeLike | None = None,
        tokenizer_record: TokenizerRecord | None = None,
        drafts: Path | None = None,
    ) -> None:
        if dtype is None:
            dtype = np.uint16 if vocab_size is not None and vocab_size < _UINT16_BELOW else np.int32
        self.prefix = output_path(prefix)
        self.dtype: np.dtype = np.dtype(dtype)
        if self.dtype not in DTYPES.values():
            names = ", ".join(known.name for known in DTYPES.values())
            raise DataError(f"{prefix}: tokens cannot be stored as {self.dtype}. Use one of {names}.")
        self.num_documents = self.num_sequences = self.num_tokens = 0
        self._vocab_size, self._tokenizer_record, self._drafts = vocab_size, tokenizer_record, drafts

    def __enter__(self) -> Self:
        self._session = self._writing()
        self._session.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._session.__exit__(kind, error, trace)

    def add_document(self, sequences: Iterable[ArrayLike]) -> None:
        """Appends one document, given as its sequences of token ids."""
        arrays = [np.asarray(sequence) for sequence in sequences]
        if any(array.ndim != 1 for array in arrays):
            raise DataError(f"{self.prefix}: a document is a list of sequences, such as [[5, 6], [7]].")
        filled = [array for array in arrays if array.size]  # NumPy takes an empty list for floats.
        tokens = np.concatenate(filled) if filled else np.zeros(0, self.dtype)
        self.add_documents(tokens, [len(array) for array in arrays], [len(arrays)])

    def add_documents(
        self, tokens: ArrayLike, sequence_lengths: ArrayLike, sequences_per_document: ArrayLike
    ) -> None:
        """Appends many documents: all their ids in one flat array, and how to cut it up."""
        tokens = np.asarray(tokens)
        lengths = np.asarray(sequence_lengths, dtype=np.int64)
        counts = np.asarray(sequences_per_document, dtype=np.int64)
        if lengths.sum() != tokens.size or counts.sum() != lengths.size or (counts < 0).any():
            raise DataError(
                f"{self.prefix}: got {tokens.size} tokens for sequences that total {lengths.sum()}, and "
                f"{lengths.size} sequences for documents that total {counts.sum()}. Each pair must agree."
            )
        if ((lengths < 0) | (lengths >= 2**31)).any():
            raise DataError(f"{self.prefix}: a sequence must have from 0 to {2**31 - 1:,} tokens.")
        ends = np.cumsum(lengths)
        self._check_ids(tokens, ends)
        self._tokens.write(np.ascontiguousarray(tokens, dtype=self.dtype).data)
        self._lengths.write(lengths.astype("<i4").data)
        self._starts.write(((self.num_tokens + ends - lengths) * self.dtype.itemsize).astype("<i8").data)
        self._document_ends.write((self.num_sequences + np.cumsum(counts)).astype("<i8").data)
        if self._tokenizer_record:
            self._hashes.write(
                hash_documents(tokens, np.append(0, ends)[np.append(0, np.cumsum(counts))]).data
            )
        self.num_tokens += tokens.size
        self.num_sequences += lengths.size
        self.num_documents += counts.size

    def _check_ids(self, tokens: np.ndarray, ends: np.ndarray) -> None:
        """Raises unless every id is a whole number that fits the vocabulary and the dtype."""
        if not tokens.size:
            return
        if tokens.dtype.kind not in "iu":
            raise DataError(f"{self.prefix}: token ids must be whole numbers, not {tokens.dtype}.")
        limit, fix = int(np.iinfo(self.dtype).max) + 1, f"Use a wider dtype than {self.dtype}."
        if self._vocab_size is not None and self._vocab_size <= limit:
            limit, fix = self._vocab_size, "Give the vocab_size of the tokenizer that made these ids."
        if int(tokens.min()) < 0 or int(tokens.max()) >= limit:
            place = int(np.argmax((tokens < 0) | (tokens > limit - 1)))
            sequence = self.num_sequences + int(np.searchsorted(ends, place, side="right"))
            token = tokens.flat[place]
            raise DataError(
                f"{self.prefix}: sequence {sequence} has the token id {token}, outside 0 to {limit - 1}. "
                + (fix if token >= 0 else "Ids cannot be negative.")
            )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Opens the temporary files, and puts the dataset in place if the block succeeds."""
        folder = self.prefix.parent
        index_path = Path(f"{self.prefix}.idx")
        with contextlib.ExitStack() as scratch:
            with (
                replacing(index_path, self._drafts) as new_index,
                replacing(Path(f"{self.prefix}.bin"), self._drafts) as new_tokens,
            ):
                # Spools stay beside the output, since the system's temporary folder is often small.
                spools = [scratch.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(4)]
                self._lengths, self._starts, self._document_ends, self._hashes = spools
                self._document_ends.write(bytes(8))  # The document index starts with 0.
                with new_tokens.open("wb") as self._tokens:
                    yield
                self._write_index(new_index, spools[:3])
                # The new index is the last file to appear, and an old one must never describe the new tokens.
                index_path.unlink(missing_ok=True)
            if self._tokenizer_record:
                stamp = DatasetFiles(self.prefix).stamp
                write_record(self.prefix, self._tokenizer_record, stamp)
                write_hashes(self.prefix, self._hashes, stamp)
            else:
                for name in (record_path(self.prefix), hashes_path(self.prefix)):
                    Path(name).unlink(missing_ok=True)

    def _write_index(self, path: Path, spools: Iterable[IO[bytes]]) -> None:
        """Writes the .idx file: its header, and then the arrays that were spooled to temporary files."""
        code = next(code for code, dtype in DTYPES.items() if dtype == self.dtype)
        with path.open("wb") as file:
            file.write(
                MMAP_HEADER.pack(MMAP_MAGIC, VERSION, code, self.num_sequences, self.num_documents + 1)
            )
            for spool in spools:
                spool.seek(0)
                shutil.copyfileobj(spool, file)
