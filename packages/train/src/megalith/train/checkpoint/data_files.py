"""What a checkpoint records of the files that its run read, so that a resume notices if they have changed."""

import zlib
from dataclasses import dataclass
from pathlib import Path

_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class DataFile:
    """Describes a training dataset, a folder of shards or a pair of files, as a checkpoint records it."""

    name: str
    size: str
    """The size in words, such as "6,561 tokens"."""
    digest: str | None
    """Any text that changes with the file's content. Where it is None, a resume compares only the size."""
    checksum: str | None = None
    """A checksum of more of the content than the digest covers. It is compared only if both files have one."""

    def is_same(self, other: "DataFile") -> bool:
        """Returns whether the two files have the same content, whatever their names."""
        if None in (self.digest, other.digest):
            return self.size == other.size
        return self.digest == other.digest and len({self.checksum, other.checksum} - {None}) < 2


def bounded_checksum(path: str | Path, most_bytes: int) -> str:
    """Returns a checksum of a file or, if it is larger than `most_bytes`, of so many bytes in evenly spread blocks."""
    value, size = 0, Path(path).stat().st_size
    blocks = -(-size // _BLOCK_BYTES)
    count = min(blocks, max(2, most_bytes // _BLOCK_BYTES))
    with Path(path).open("rb") as file:
        for number in range(count):
            file.seek((blocks - 1) * number // max(1, count - 1) * _BLOCK_BYTES)
            value = zlib.crc32(file.read(_BLOCK_BYTES), value)
    return f"{most_bytes}:{size}:{value:08x}"


def bound_of(checksum: str) -> int:
    """Returns the `most_bytes` that gave this checksum. Only checksums with the same bound can be compared."""
    return int(checksum.partition(":")[0])
