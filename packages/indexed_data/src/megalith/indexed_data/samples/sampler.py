"""The order in which samples are visited."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.samples.hashing import derive_key, shuffled
from megalith.indexed_data.samples.source import require_at_least


class Sampler:
    """Maps a position, `epoch * length + offset`, to sample indices.

    "single" is file order, and "cyclic" a new shuffle in each epoch. With `shard_sizes`, "cyclic"
    shuffles the shards and then the rows within each, so that reading stays in one shard at a time.

    `take` keeps no state. With a `batch_size`, this is also a `batch_sampler` for PyTorch's `DataLoader`: each pass
    gives the batches of the next epoch, or of the one that `set_epoch` chose.
    """

    def __init__(
        self,
        length: int,
        *,
        kind: Literal["single", "cyclic"],
        seed: int,
        drop_last: bool = True,
        shard_sizes: Sequence[int] | None = None,
        batch_size: int | None = None,
    ) -> None:
        if kind not in ("single", "cyclic"):
            raise DataError(f"There is no sampler {kind!r}. Use single or cyclic.")
        if length < 1:
            raise DataError("There are no samples to draw from. Add data, or give the split a larger weight.")
        self.length, self.kind, self.seed, self.drop_last = length, kind, seed, drop_last
        self.batch_size, self._epoch = batch_size, 0
        self._sizes = np.array([length] if shard_sizes is None else shard_sizes, dtype=np.int64)
        if self._sizes.sum() != length:
            raise DataError(f"The shards hold {self._sizes.sum():,} samples, but the length is {length:,}.")

    def take(self, position: int, size: int) -> tuple[np.ndarray, int]:
        """Returns the int64 indices of the batch at `position`, and the position of the next batch.

        A batch never spans epochs. An epoch's remainder is skipped with `drop_last`, and is a short
        batch without.
        """
        require_at_least(0, position=position)
        require_at_least(1, size=size)
        if self.drop_last and size > self.length:
            raise DataError(
                f"A batch of {size:,} cannot be drawn from {self.length:,} samples. "
                "Use a smaller batch, add data, or turn drop_last off."
            )
        epoch, offset = divmod(self._skip_remainder(position, size), self.length)
        stop = min(offset + size, self.length)
        places = np.arange(offset, stop, dtype=np.int64)
        return self.at(places, epoch), self._skip_remainder(epoch * self.length + stop, size)

    def at(self, places: np.ndarray, epoch: int = 0) -> np.ndarray:
        """Returns the sample indices at these int64 offsets of an epoch."""
        return places if self.kind == "single" else self._shuffle(places, epoch)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, counting from 0."""
        self._epoch = epoch

    def __len__(self) -> int:
        size = self._loader_batch_size()
        return self.length // size if self.drop_last else -(-self.length // size)

    def __iter__(self) -> Iterator[list[int]]:
        """Yields the next epoch's batches of indices, as a DataLoader's `batch_sampler` does."""
        position, self._epoch = self._epoch * self.length, self._epoch + 1
        end = position + self.length
        while position < end:
            indices, position = self.take(position, self._loader_batch_size())
            yield indices.tolist()

    def _loader_batch_size(self) -> int:
        if self.batch_size is None:
            raise DataError("Give the Sampler a batch_size, to use it as a DataLoader's batch_sampler.")
        require_at_least(1, batch_size=self.batch_size)
        return self.batch_size

    def _skip_remainder(self, position: int, size: int) -> int:
        """Returns the start of the next epoch if `drop_last` leaves out the rest of this one, or else `position`."""
        remaining = self.length - position % self.length
        return position + remaining if self.drop_last and remaining < size else position

    def _shuffle(self, places: np.ndarray, epoch: int) -> np.ndarray:
        """Returns the indices at these offsets of an epoch in which the shards, and the rows of each, are shuffled."""
        sizes = self._sizes
        order = shuffled(np.arange(len(sizes)), len(sizes), derive_key("shards", self.seed, epoch))
        ends = np.cumsum(sizes[order])
        turns = np.searchsorted(ends, places, side="right")
        indices = np.empty_like(places)
        for turn in np.unique(turns):
            shard, here = order[turn], turns == turn
            rows = places[here] - (ends[turn] - sizes[shard])
            key = derive_key("rows", self.seed, epoch, shard)
            indices[here] = sizes[:shard].sum() + shuffled(rows, int(sizes[shard]), key)
        return indices
