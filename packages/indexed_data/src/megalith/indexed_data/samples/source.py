"""The interface of every source of samples, and helpers for writing one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from megalith.indexed_data.errors import DataError

Batch = dict[str, np.ndarray]

NO_LABEL = -1


class SampleSource(Protocol):
    """A source of numbered samples. A sample depends only on its number, never on the batch or the process."""

    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray) -> Batch:
        """Returns int64 arrays with one row per index, padded on the right. `labels` is -1 where there is none."""
        ...


class Dataset(ABC):
    """The base class of sources, which makes each a map-style dataset for PyTorch's `DataLoader`."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: np.ndarray) -> Batch:
        """Returns the samples with these indices, as `SampleSource.batch` does."""

    def prefetch(self, indices: np.ndarray) -> None:  # noqa: B027
        """Starts to fetch what these samples need from object storage, and does not wait for it."""

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index + len(self) if index < 0 else index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """Returns the rows of one batch. They are padded alike, so the default `collate_fn` stacks them."""
        batch = self.batch(np.asarray(indices))
        return [{name: values[row] for name, values in batch.items()} for row in range(len(indices))]


def prefetch(source: object, indices: np.ndarray) -> None:
    """Tells a source that these samples will soon be read, if it has a use for that."""
    if isinstance(source, Dataset) and len(indices):
        source.prefetch(indices)


def checked_indices(indices: np.ndarray, length: int) -> np.ndarray:
    """Returns the indices as int64, and raises IndexError if one is outside a source of this length."""
    indices = np.ascontiguousarray(indices, dtype=np.int64)
    outside = (indices < 0) | (indices >= length)
    if outside.any():
        raise IndexError(f"sample {indices[outside][0]} was asked of a source with {length} samples")
    return indices


def pad_rows(flat: np.ndarray, lengths: np.ndarray, width: int, fill: int) -> np.ndarray:
    """Cuts a flat array into rows of these lengths, and returns them padded with `fill` as [len(lengths), width]."""
    rows = np.full((len(lengths), width), fill, dtype=np.int64)
    rows[np.arange(width) < lengths[:, None]] = flat
    return rows


def require_at_least(minimum: int, **settings: int) -> None:
    """Raises if any of the named settings is below the minimum."""
    for name, value in settings.items():
        if value < minimum:
            raise DataError(f"`{name}` is {value}; it must be at least {minimum}.")
