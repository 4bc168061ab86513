"""Parses and checks the .idx file of a dataset, in either format."""

import struct
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.layout import (
    DTYPES,
    LEGACY_HEADER,
    LEGACY_MAGIC,
    MMAP_HEADER,
    MMAP_MAGIC,
    VERSION,
)

REMAKE_ADVICE = "Copy the .bin and the .idx again, or run `megalith preprocess` again."
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Index:
    """The content of an .idx file. The arrays are views of the file where its layout allows."""

    format: str  # "mmap" or "lazy"
    dtype: np.dtype
    lengths: np.ndarray
    offsets: np.ndarray  # Where each sequence starts in the .bin file.
    offsets_per_token: int  # The mmap format counts in bytes, the legacy one in tokens.
    document_index: np.ndarray


def read_index(path: str, raw: np.ndarray) -> Index:
    """Parses the bytes of the index at `path`. Its counts are compared with their number before anything is built."""
    start = raw[:64].tobytes()
    if start.startswith(MMAP_MAGIC):
        dtype, (count, entries) = _read_header(path, raw, MMAP_HEADER)
        columns = [("<i4", count), ("<i8", count), ("<i8", entries)]
        lengths, offsets, documents = _read_arrays(path, raw, MMAP_HEADER.size, columns, optional_bytes=count)
        return Index("mmap", dtype, lengths, offsets, dtype.itemsize, documents)
    if start.startswith(LEGACY_MAGIC):
        dtype, (_, count, num_sizes, entries) = _read_header(path, raw, LEGACY_HEADER)
        columns = [("<i8", size) for size in (count + 1, count + 1, num_sizes, entries)]
        _, offsets, sizes, documents = _read_arrays(path, raw, LEGACY_HEADER.size, columns)
        if num_sizes != count:
            raise DataError(f"{path} holds items of several dimensions. Only token sequences can be read.")
        return Index("lazy", dtype, sizes.astype(np.int32), offsets[:-1], 1, documents)
    if start.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    raise DataError(f"{path} is not a Megatron index: it starts with {start[:9]!r}. {REMAKE_ADVICE}")


def _read_header(path: str, raw: np.ndarray, header: struct.Struct) -> tuple[np.dtype, list[int]]:
    """Checks an index's header, and returns the tokens' dtype and the header's counts."""
    if len(raw) < header.size:
        raise DataError(f"{path} is truncated: its {len(raw)} bytes end inside the header. {REMAKE_ADVICE}")
    _, version, code, *counts = header.unpack(raw[: header.size].tobytes())
    if version != VERSION:
        raise DataError(f"{path} has format version {version}; only {VERSION} can be read. {REMAKE_ADVICE}")
    if code not in DTYPES:
        raise DataError(f"{path} has dtype code {code}, which is no type of token ids. {REMAKE_ADVICE}")
    return DTYPES[code], counts


def _read_arrays(
    path: str, raw: np.ndarray, start: int, columns: list[tuple[str, int]], optional_bytes: int = 0
) -> list[np.ndarray]:
    """Returns views of the arrays that follow the header, given the dtype and the length of each.

    The file may have `optional_bytes` more, as a multimodal dataset's index does.
    """
    expected = start + sum(np.dtype(dtype).itemsize * count for dtype, count in columns)
    if len(raw) not in (expected, expected + optional_bytes):
        state = "truncated" if len(raw) < expected else "damaged"
        raise DataError(
            f"{path} is {state}: it has {len(raw):,} bytes, and its header calls for {expected:,}. {REMAKE_ADVICE}"
        )
    arrays = []
    for dtype, count in columns:
        arrays.append(np.frombuffer(raw, dtype, count, start))
        start += arrays[-1].nbytes
    return arrays


def check_index(path: str, index: Index) -> None:
    """Checks that the sequences lie back to back and that the documents cover them in order."""

    def refuse(problem: str) -> NoReturn:
        raise DataError(f"{path} is damaged: {problem}. {REMAKE_ADVICE}")

    position = 0
    for first in range(0, len(index.lengths), _CHUNK):
        sizes = index.lengths[first : first + _CHUNK].astype(np.int64) * index.offsets_per_token
        ends = position + np.cumsum(sizes)
        wrong = (sizes < 0) | (index.offsets[first : first + _CHUNK] != ends - sizes)
        if wrong.any():
            refuse(f"the lengths and the offsets disagree at sequence {first + wrong.argmax()}")
        position = ends[-1]

    documents = index.document_index
    if not len(documents) or documents[0] != 0 or documents[-1] != len(index.lengths):
        refuse(f"its documents do not cover its {len(index.lengths):,} sequences")
    for first in range(0, len(documents), _CHUNK):
        backwards = np.diff(documents[first : first + _CHUNK + 1]) < 0
        if backwards.any():
            refuse(f"document {first + backwards.argmax()} ends before it starts")
