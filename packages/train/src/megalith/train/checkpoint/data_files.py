"""What a checkpoint records of the files that its run read, so that a resume notices other content."""

import zlib
from dataclasses import dataclass
from pathlib import Path

_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class DataFile:
    """A training dataset, folder of shards or pair of files, as a checkpoint records it."""

    name: str
    size: str
    """In words."""
    digest: str | None
    """Any text that changes with its content. Only the first release recorded none."""
    checksum: str | None = None
    """Of more of its content than the digest covers. It counts where both sides of a comparison have one."""

    def is_same(self, other: "DataFile") -> bool:
        """Whether the two have the same content, wherever they lie."""
        if None in (self.digest, other.digest):
            return self.size == other.size
        return self.digest == other.digest and len({self.checksum, other.checksum} - {None}) < 2


def recorded_count(file: DataFile) -> int:
    """The tokens or rows of a built-in task's file, whose size starts with their number; otherwise 0."""
    number = file.size.partition(" ")[0].replace(",", "")
    return int(number) if number.isdecimal() else 0


def bounded_checksum(path: str | Path, most_bytes: int) -> str:
    """Of a whole file or, if it is larger than `most_bytes`, of evenly spread blocks that total so many."""
    value, size = 0, Path(path).stat().st_size
    blocks = -(-size // _BLOCK_BYTES)
    count = min(blocks, max(2, most_bytes // _BLOCK_BYTES))
    with Path(path).open("rb") as file:
        for number in range(count):
            file.seek((blocks - 1) * number // max(1, count - 1) * _BLOCK_BYTES)
            value = zlib.crc32(file.read(_BLOCK_BYTES), value)
    return f"{most_bytes}:{size}:{value:08x}"


def bound_of(checksum: str) -> int:
    """The `most_bytes` that gave this checksum. Only those with the same can be compared."""
    return int(checksum.partition(":")[0])
