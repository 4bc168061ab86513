"""Divides a corpus into parts that ranks can share, and keeps each finished part on disk for a resume."""

import hashlib
import json
import math
import re
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megalith.indexed_data._common.atomic import replacing
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.preprocessing.encoding import Encoded
from megalith.indexed_data.preprocessing.markers import MarkerTally
from megalith.indexed_data.reading.input_files import InputFile

_VERSION = 1  # Part of every name, so that releases which write different parts never share them.
_PARTS = 128
_SMALLEST_PART, _LARGEST_PART = 1 << 20, 1 << 26
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_NAME = re.compile(r"([0-9a-f]{24})-(\d+)(-last)?\.npz")
_ARRAYS = ("tokens", "lengths", "sequences_per_document", "hashes")


class Group(NamedTuple):
    """One large file, or several consecutive small ones. Its rows are cut into parts of about `part_size` characters.

    Neither the groups nor their parts depend on the number of ranks.
    """

    name: str
    """A digest of all that decides its parts."""
    files: list[InputFile]
    part_size: int
    share: tuple[float, float]
    """Where it starts and ends in the whole input, from 0 to 1."""

    def owner(self, part: int, ranks: int) -> int:
        """Returns the rank that encodes a part.

        Each rank has an equal stretch of the input. The number of a group's parts is not known before it is read, so
        they are spread evenly over its stretch by the golden ratio.
        """
        start, stop = self.share
        return min(int((start + (stop - start) * ((0.5 + part * _GOLDEN_RATIO) % 1)) * ranks), ranks - 1)

    def is_read_by(self, rank: int, ranks: int) -> bool:
        """Returns whether the rank may own some of its parts."""
        return min(int(self.share[0] * ranks), ranks - 1) <= rank <= int(self.share[1] * ranks)


def make_groups(files: Sequence[InputFile], settings: str) -> list[Group]:
    """Returns the groups of these files. `settings` stands for everything else that decides the token ids."""
    total = sum(file.size for file in files)
    # A power of two keeps the finished parts valid when one file is corrected.
    part_size = min(max(1 << (total // _PARTS).bit_length(), _SMALLEST_PART), _LARGEST_PART)
    groups, held, start, stop = [], [], 0, 0
    for number, file in enumerate(files, 1):
        held.append(file)
        stop += file.size
        if stop - start >= part_size // 2 or number == len(files):
            # Two listings of one file are two groups, so the position counts too.
            key = repr((_VERSION, settings, part_size, number, held)).encode(errors="surrogatepass")
            share = (start / max(total, 1), stop / max(total, 1))
            groups.append(Group(hashlib.sha256(key).hexdigest()[:24], held, part_size, share))
            held, start = [], stop
    return groups


class Parts:
    """The finished parts in a folder. Each is one .npz file, which appears only when it is complete."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[tuple[str, int], Path] = {}
        self._counts: dict[str, int] = {}
        for path in folder.glob("*.npz"):
            if found := _NAME.fullmatch(path.name):
                self._files[found[1], int(found[2])] = path
                if found[3]:
                    self._counts[found[1]] = int(found[2]) + 1

    def has(self, group: Group, part: int) -> bool:
        """Returns whether a part was finished when the folder was listed."""
        return (group.name, part) in self._files

    def of(self, group: Group) -> list[Path] | None:
        """Returns the files of a group's parts in order, or None unless all were finished."""
        parts = range(self._counts.get(group.name, 0))
        is_whole = parts and all(self.has(group, part) for part in parts)
        return [self._files[group.name, part] for part in parts] if is_whole else None

    def write(self, group: Group, part: int, is_last: bool, chunks: Sequence[list[Encoded]]) -> None:
        """Stores a part, given the encoded columns of each of its chunks."""
        arrays: dict[str, Any] = {}
        notes = []
        for column, pieces in enumerate(zip(*chunks, strict=True)):
            for name in _ARRAYS:
                arrays[f"{name}{column}"] = _narrowed(np.concatenate([getattr(one, name) for one in pieces]))
            notes.append([[one.file, one.dropped, vars(one.markers)] for one in pieces])
        with (
            replacing(self._folder / f"{group.name}-{part}{'-last' * is_last}.npz") as draft,
            draft.open("wb") as file,
        ):
            np.savez(file, notes=np.frombuffer(json.dumps(notes).encode(), np.uint8), **arrays)


def clear_parts(folder: Path) -> None:
    """Deletes the parts in a folder, and the drafts that a killed job has left. Any other file stays."""
    clear_drafts(folder)
    for path in folder.glob("*"):
        if _NAME.fullmatch(path.name):
            path.unlink()


def clear_drafts(folder: Path) -> None:
    """Deletes the drafts that a killed job has left in a folder. No rank may be writing one."""
    for path in folder.glob(".*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def read_arrays(paths: Sequence[Path], column: int, *names: str) -> Iterator[list[np.ndarray]]:
    """Yields the named arrays of one column, for each part that has any rows."""
    for path in paths:
        if arrays := _load(path, [f"{name}{column}" for name in names]):
            yield arrays


def read_notes(paths: Sequence[Path]) -> Iterator[tuple[int, str, int, MarkerTally]]:
    """Yields the column, the file, the number of dropped documents and the markers of each chunk."""
    for path in paths:
        for column, chunks in enumerate(json.loads(_load(path, ["notes"])[0].tobytes())):
            for file, dropped, tally in chunks:
                yield column, file, dropped, MarkerTally(**tally | {"found": Counter(tally["found"])})


def _load(path: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Returns those of the named arrays that a part has. A damaged part is deleted, so that a resume makes it again."""
    try:
        with np.load(path) as part:
            return [part[name] for name in names if name in part]
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        path.unlink()
        raise DataError(f"{path} was damaged, and has been deleted. Run the same command again.") from error


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Returns the values as uint16 if all fit, which halves the size of most parts."""
    fits = values.dtype.kind == "i" and 0 <= values.min(initial=0) <= values.max(initial=0) < 2**16
    return values.astype(np.uint16) if fits else values
