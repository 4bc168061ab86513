"""The file beside a dataset that has a hash of each document, so that finding duplicates need not read the tokens."""

import hashlib
import itertools
import shutil
from pathlib import Path
from typing import IO

import numpy as np

from megalith.indexed_data._common.atomic import replacing
from megalith.indexed_data.storage.files import LocalFile

_MAGIC = b"MGHASH01"  # It ends in the format's version. The dataset's stamp follows, and then the hashes.


def hashes_path(prefix: Path | str) -> str:
    """Returns the path of the hashes that belong to a dataset."""
    return f"{prefix}.hashes"


def hash_documents(tokens: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Returns a uint64 for each document, where document d is tokens[bounds[d] : bounds[d + 1]], of any dtype."""
    data = np.ascontiguousarray(tokens, "<u4").data
    digests = (
        hashlib.sha256(data[start:stop]).digest()[:8] for start, stop in itertools.pairwise(bounds.tolist())
    )
    return np.frombuffer(b"".join(digests), "<u8")


def write_hashes(prefix: Path, hashes: IO[bytes], stamp: str) -> None:
    """Writes the file from a spool of hashes, with the stamp by which later changes to the dataset are noticed."""
    with replacing(Path(hashes_path(prefix))) as draft, draft.open("wb") as file:
        file.write(_MAGIC + bytes.fromhex(stamp))
        hashes.seek(0)
        shutil.copyfileobj(hashes, file)


def read_hashes(path: Path, stamp: str, documents: int) -> np.ndarray | None:
    """Maps the hashes, or returns None unless they are those of a dataset with this stamp and so many documents."""
    data, header = LocalFile(path).mapped(), _MAGIC + bytes.fromhex(stamp)
    is_current = len(data) == len(header) + 8 * documents and data[: len(header)].tobytes() == header
    return data[len(header) :].view("<u8") if is_current else None
