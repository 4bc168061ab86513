"""Sources that join, blend or mix the samples of other sources."""

import abc
import array
import bisect
import math
from collections.abc import Sequence

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.cache import CachedArrays, cached
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.source import (
    NO_LABEL,
    Batch,
    Dataset,
    SampleSource,
    checked_indices,
    prefetch,
    require_at_least,
)
from megalith.indexed_data.samples.splits import normalised

_LONGEST_MIXTURE = 500_000_000
_BLEND_STRETCH = 128


class _Combination(Dataset):
    """Sends each index to one of the sources, and puts their rows back in order."""

    def __init__(self, sources: Sequence[SampleSource], length: int) -> None:
        self._sources, self._length = list(sources), length
        self.pad_id: int = next((source.pad_id for source in sources if hasattr(source, "pad_id")), 0)

    @abc.abstractmethod
    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the source of each sample, counted among those whose weight is not 0, and its index there."""

    def __len__(self) -> int:
        return self._length

    def prefetch(self, indices: np.ndarray) -> None:
        """Tells each source which of its samples these are."""
        owners, items = self.locate(indices)
        for owner in np.unique(owners).tolist():
            prefetch(self._sources[owner], items[owners == owner].astype(np.int64))

    def batch(self, indices: np.ndarray) -> Batch:
        """Returns these samples, padded to the widest row of any source."""
        owners, items = self.locate(checked_indices(indices, len(self)))
        present = np.unique(owners).tolist() or [0]
        parts = [self._sources[owner].batch(items[owners == owner].astype(np.int64)) for owner in present]
        if len(parts) == 1:
            return parts[0]
        fills = {"labels": NO_LABEL, "tokens": self.pad_id, "decoder_tokens": self.pad_id}
        batch = {}
        for name in parts[0]:
            widest = max(part[name].shape[1:] for part in parts)
            batch[name] = np.full((len(owners), *widest), fills.get(name, 0), parts[0][name].dtype)
            for owner, part in zip(present, parts, strict=True):
                batch[name][owners == owner, *map(slice, part[name].shape[1:])] = part[name]
        return batch


class Concatenation(_Combination):
    """The first `lengths[i]` samples of each source (by default all), one source after another."""

    def __init__(self, sources: Sequence[SampleSource], lengths: Sequence[int] | None = None) -> None:
        available = [len(source) for source in sources]
        lengths = available if lengths is None else list(lengths)
        fits = len(lengths) == len(sources) and all(0 <= n <= available[i] for i, n in enumerate(lengths))
        if not sources or not fits:
            raise DataError(f"Cannot take {lengths} samples from sources that have {available}.")
        self.lengths, self._starts = lengths, np.cumsum([0, *lengths])
        super().__init__(sources, sum(lengths))

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the source of each sample, and its index there."""
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        return owners, indices - self._starts[owners]


def blend_requests(weights: Sequence[float], num_samples: int) -> list[int]:
    """Returns how many samples to ask of each corpus for a blend of `num_samples`, with Megatron's margin."""
    return [math.ceil(num_samples * share * 1.005) for share in normalised(weights, "blend's weights")]


def blend_order(shares: Sequence[float], length: int, cache_dir: StrPath | None) -> CachedArrays:
    """Returns a blend's order: the source of each position as "owners", and its sample there as "items"."""

    def build() -> list[np.ndarray]:
        """Returns, for each sample of the blend, its source and its index in that source."""
        from megalith.indexed_data.kernels.indices import fill_blend

        owners = np.empty(length, np.min_scalar_type(len(shares)))
        items = np.empty(length, np.uint32 if length < 2**32 else np.int64)
        weights, taken, candidates = np.array(shares), np.zeros(len(shares)), np.arange(len(shares))
        stretch = _BLEND_STRETCH if len(shares) > 4 * _BLEND_STRETCH else length
        for first in range(0, length, max(1, stretch)):
            stop = first + stretch
            if stretch < length:
                # At each position of the stretch, one of the sources that lead at its start has not been chosen yet,
                # and has only fallen further behind. So no source can win that stays short of all those leaders.
                bar = np.partition(weights * max(first, 1) - taken, -stretch)[-stretch]
                candidates = np.flatnonzero(weights * stop - taken >= bar)
            fill_blend(weights, candidates, taken, first, owners[first:stop], items[first:stop])
        return [owners, items]

    key = {"weights": shares, "length": length}
    return cached(build, ["owners", "items"], label="blend", key=key, cache_dir=cache_dir, beside=None)


class Blend(_Combination):
    """Interleaves sources by weight, as Megatron does: each position goes to the one furthest behind its share.

    A source of weight 0 is never touched. One that runs out starts again from its first sample.
    """

    def __init__(
        self,
        sources: Sequence[SampleSource],
        weights: Sequence[float],
        length: int,
        *,
        cache_dir: StrPath | None = None,
    ) -> None:
        require_at_least(1, length=length)
        sources, shares = _with_weight(sources, weights, "blend's weights")
        super().__init__(sources, length)
        self._sizes = np.array([len(source) for source in sources])
        self._order = blend_order(shares, length, cache_dir)

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the source of each sample, counted among those whose weight is not 0, and its index there."""
        owners = self._order["owners"][indices]
        return owners, self._order["items"][indices] % self._sizes[owners]


def temperature_probabilities(lengths: Sequence[int], temperature: float) -> list[float]:
    """Returns probabilities in proportion to `length ** (1 / temperature)`, which are more even above 1."""
    if not temperature > 0:
        raise DataError(f"The sampling temperature is {temperature}; it must be above 0.")
    shares = normalised(lengths, "numbers of rows")
    return normalised([(share / max(shares)) ** (1 / temperature) for share in shares], "probabilities")


class Mixture(_Combination):
    """Mixes sources as NeMo does: it draws a source, and then its next shuffled sample, until all have been seen.

    Sources that run out early are shuffled again and repeat. A probability of 0 leaves a source out.
    """

    def __init__(self, sources: Sequence[SampleSource], probabilities: Sequence[float], *, seed: int) -> None:
        self.lengths, self.probabilities = [len(source) for source in sources], list(probabilities)
        sources, shares = _with_weight(sources, probabilities, "sampling probabilities")
        sizes = [len(source) for source in sources]
        size, share = max(zip(sizes, shares, strict=True), key=lambda pair: pair[0] / pair[1])
        if size / share > _LONGEST_MIXTURE:
            raise DataError(
                f"A file of {size:,} rows with the probability {share:.2g} makes an epoch of about "
                f"{size / share:.2g} samples. Raise its entry in `probabilities`, or make that 0 to leave it out."
            )
        self._owners, self._items = _mix(sizes, shares, np.random.RandomState(seed % 2**32))
        super().__init__(sources, len(self._owners))

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the source of each sample, counted among those whose weight is not 0, and its index there."""
        return self._owners[indices], self._items[indices]


def _mix(
    sizes: list[int], shares: list[float], generator: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the source and the sample for each position of one epoch of a mixture."""
    thresholds = np.cumsum(shares)[:-1].tolist()
    orders = [generator.permutation(size) for size in sizes]
    taken, unfinished = [0] * len(sizes), set(range(len(sizes)))
    owners, items = array.array("I"), array.array("I")
    while unfinished:
        owner = bisect.bisect_right(thresholds, generator.random_sample())
        owners.append(owner)
        items.append(orders[owner][taken[owner]])
        taken[owner] += 1
        if taken[owner] == sizes[owner]:
            unfinished.discard(owner)
            orders[owner], taken[owner] = generator.permutation(sizes[owner]), 0
    return np.asarray(owners), np.asarray(items)


def _with_weight(
    sources: Sequence[SampleSource], weights: Sequence[float], what: str
) -> tuple[list[SampleSource], list[float]]:
    """Returns the sources whose weight is above 0, and their shares."""
    if len(weights) != len(sources):
        raise DataError(f"The {what} are {list(weights)}, for {len(sources)} datasets. Give one for each.")
    shares = normalised(weights, what)
    kept = [i for i, share in enumerate(shares) if share > 0]
    for i in kept:
        if not len(sources[i]):
            raise DataError(f"Dataset {i + 1} of {len(sources)} has no samples. Remove it from the list.")
    return [sources[i] for i in kept], [shares[i] for i in kept]
