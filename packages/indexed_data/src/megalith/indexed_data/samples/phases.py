"""A blend whose weights change from phase to phase, while each corpus goes on from its own position."""

import abc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.cache import CachedArrays, build_each, cached
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.combine import Blend, Concatenation, blend_order, blend_requests
from megalith.indexed_data.samples.sampler import Sampler
from megalith.indexed_data.samples.source import Batch, Dataset, SampleSource, checked_indices, prefetch
from megalith.indexed_data.samples.splits import normalised

MakeSamples = Callable[[int, int], SampleSource]
"""A function that takes a number of samples and a seed, and returns at least so many of one corpus, in whole passes."""

_SEED_STRIDE = 1_000_003  # Megatron's indices also use seed + 1, so seeds must be further apart.
_SLOTS_AT_ONCE = 1 << 22
# A corpus that runs out is extended by one pass, or by this share of its length, so that it never needs many indices.
_GROWTH = 0.25


class BlendPhase(NamedTuple):
    """A run of consecutive samples that are drawn with the same weights."""

    weights: Mapping[int, float]
    """The weight of each corpus, by its number. All are above 0, and their order settles ties."""
    length: int
    request: int | None = None
    """If given, these corpora start anew, in the order that Megatron gives a run of so many samples."""
    seed_number: int = 0
    """Gives each such new start a seed of its own. 0 stands for the blend's own seed."""


class BlendPlan:
    """Decides the samples of consecutive phases from its arguments alone. No phase changes an earlier one.

    With the order "cyclic", the samples that a phase has requested are shuffled once more, as a whole.
    """

    def __init__(
        self,
        phases: Sequence[BlendPhase],
        *,
        seed: int,
        order: Literal["single", "cyclic"] = "single",
        cache_dir: StrPath | None = None,
    ) -> None:
        self._phases = [phase for phase in phases if phase.length]
        self._seed, self._is_cyclic, self._cache_dir = seed, order == "cyclic", cache_dir

    def counts(self) -> dict[int, int]:
        """Returns how many samples each corpus gives over all phases."""
        totals: Counter[int] = Counter()
        for _, counts in self.counts_by_phase():
            totals.update(counts)
        return dict(totals)

    def counts_by_phase(self) -> Iterator[tuple[BlendPhase, dict[int, int]]]:
        """Yields each phase that has samples, with how many each of its corpora gives."""
        for phase in self._phases:
            parts = [self._shuffled_counts(phase)] if self._shuffles(phase) else []
            parts.append(self._counts(phase, phase.length - sum(map(sum, parts))))
            yield phase, {corpus: sum(counts) for corpus, *counts in zip(phase.weights, *parts, strict=True)}

    def samples(self, corpora: Mapping[int, MakeSamples]) -> SampleSource:
        """Returns all phases as one source. Reading a phase raises if one of its corpora is not given here."""
        streams: dict[int, _CorpusStream] = {}
        parts: list[SampleSource] = []
        lengths: list[int] = []
        for phase in self._phases:
            for source, length in self._draw(phase, corpora, streams):
                parts.append(_Absent(length) if source is None else source)
                lengths.append(length)
        return Concatenation(parts, lengths)

    def _draw(
        self, phase: BlendPhase, corpora: Mapping[int, MakeSamples], streams: dict[int, "_CorpusStream"]
    ) -> Iterator[tuple[SampleSource | None, int]]:
        """Yields the phase's sources, with how many samples each gives, and moves the streams past those."""
        starting = {
            corpus: partial(_CorpusStream, corpora[corpus], request, self._seed_of(phase))
            for corpus, request in zip(phase.weights, _requests(phase, phase.request or 1), strict=True)
            if corpus in corpora and (phase.request or corpus not in streams)
        }
        streams.update(zip(starting, build_each([*starting.values()]), strict=True))
        phase_streams = [streams.get(corpus) for corpus in phase.weights]
        is_last, length = phase is self._phases[-1], phase.length
        if self._shuffles(phase):
            source, used = self._draw_shuffled(phase, phase_streams, is_last)
            yield source, used
            length -= used
        if length:
            needs = zip(phase_streams, _requests(phase, length), strict=True)
            sources = [stream.ahead(need) if stream else None for stream, need in needs]
            yield self._blend(phase, sources, length), length
        if length and not is_last:
            for stream, count in zip(phase_streams, self._counts(phase, length), strict=True):
                if stream:
                    stream.position += count

    def _draw_shuffled(
        self, phase: BlendPhase, streams: Sequence["_CorpusStream | None"], is_last: bool
    ) -> tuple[SampleSource | None, int]:
        """Returns the shuffled samples that a phase requested, and how many of them it uses.

        It leaves each corpus's stream with the samples that the phase does not use.
        """
        source = self._blend(phase, [stream.parts[0] if stream else None for stream in streams], 0)
        if source is None and len(streams) == 1:
            return None, phase.length
        size = len(source) if source else _requested_length(phase)
        used = min(size, phase.length)
        shuffled = _Shuffled(source, self._sampler(phase, size)) if source else None
        if is_last and used == phase.length:
            return shuffled, used
        if shuffled and streams[0] and len(streams) == 1:
            streams[0].parts[0], streams[0].position = shuffled, used
            return shuffled, used
        rest, totals = self._unseen(phase), self._counts(phase, size)
        for number, (stream, total) in enumerate(zip(streams, totals, strict=True)):
            if stream:
                first = stream.parts[0]
                beyond = _Slice(first, min(total, len(first)), len(first))
                stream.parts[:] = [_Unseen(first, rest, number), beyond]
        return shuffled, used

    def _shuffles(self, phase: BlendPhase) -> bool:
        """Returns whether the samples that this phase requested are shuffled once more."""
        return self._is_cyclic and phase.request is not None

    def _seed_of(self, phase: BlendPhase) -> int:
        return self._seed + phase.seed_number * _SEED_STRIDE

    def _sampler(self, phase: BlendPhase, size: int) -> Sampler:
        return Sampler(size, kind="cyclic", seed=self._seed_of(phase), drop_last=False)

    def _blend(
        self, phase: BlendPhase, sources: Sequence[SampleSource | None], length: int
    ) -> SampleSource | None:
        """Returns the phase's blend of these sources, or None if one of them is absent."""
        present = [source for source in sources if source is not None]
        if len(present) < len(sources):
            return None
        if len(present) == 1:
            return present[0]
        size = max(length, _requested_length(phase))
        return Blend(present, list(phase.weights.values()), size, cache_dir=self._cache_dir)

    def _order(self, phase: BlendPhase, length: int) -> CachedArrays:
        """Returns the phase's `blend_order`, for at least `length` positions."""
        shares = normalised(list(phase.weights.values()), "blend's weights")
        return blend_order(shares, max(length, _requested_length(phase)), self._cache_dir)

    def _counts(self, phase: BlendPhase, length: int) -> list[int]:
        """Returns how many of the blend's first `length` positions go to each corpus."""
        if len(phase.weights) == 1 or not length:
            return [length] * len(phase.weights)
        owners, counts = self._order(phase, length)["owners"][:length], np.zeros(len(phase.weights), np.int64)
        for start in range(0, length, _SLOTS_AT_ONCE):
            counts += np.bincount(owners[start : start + _SLOTS_AT_ONCE], minlength=len(counts))
        return counts.tolist()

    def _shuffled_counts(self, phase: BlendPhase) -> list[int]:
        """Returns how many samples each corpus gives to the shuffled part of a phase."""
        if len(phase.weights) == 1:
            return [phase.length]
        totals = self._counts(phase, _requested_length(phase))
        return (totals - np.diff(self._unseen(phase)["bounds"])).tolist()

    def _unseen(self, phase: BlendPhase) -> CachedArrays:
        """Returns the samples of a shuffled blend that the phase does not reach.

        They are in "items", corpus by corpus, and "bounds" says where each corpus's begin.
        """
        size = _requested_length(phase)
        used = min(size, phase.length)

        def build() -> list[np.ndarray]:
            """Returns the items that the phase has not used, grouped by corpus, and where each group starts."""
            order, sampler = self._order(phase, size), self._sampler(phase, size)
            is_unseen = np.ones(size, bool)
            for start in range(0, used, _SLOTS_AT_ONCE):
                is_unseen[sampler.take(start, min(_SLOTS_AT_ONCE, used - start))[0]] = False
            owners, items = order["owners"][:size][is_unseen], order["items"][:size][is_unseen]
            by_owner = np.argsort(owners, kind="stable")
            return [items[by_owner], owners[by_owner].searchsorted(np.arange(len(phase.weights) + 1))]

        key = {
            "weights": list(phase.weights.values()),
            "size": size,
            "used": used,
            "seed": self._seed_of(phase),
        }
        return cached(
            build, ["items", "bounds"], label="unseen", key=key, cache_dir=self._cache_dir, beside=None
        )


def _requests(phase: BlendPhase, length: int) -> list[int]:
    """Returns the most samples that each corpus can be asked for in `length` positions of the blend."""
    return [length] if len(phase.weights) == 1 else blend_requests(list(phase.weights.values()), length)


def _requested_length(phase: BlendPhase) -> int:
    """Returns the length of the blend that a phase requests, or 0 if it continues earlier streams."""
    return sum(_requests(phase, phase.request)) if phase.request else 0


class _CorpusStream:
    """One corpus's samples without end. When its first index runs out, it builds further ones with other seeds."""

    def __init__(self, make: MakeSamples, request: int, seed: int) -> None:
        self._make, self._seed = make, seed
        self.parts, self.position = [make(request, seed)], 0
        self._made = len(self.parts[0])

    def ahead(self, count: int) -> SampleSource:
        """Returns a source of at least the next `count` samples, without moving past them."""
        while sum(map(len, self.parts)) < self.position + count:
            self._seed += _SEED_STRIDE
            self.parts.append(self._make(max(1, int(self._made * _GROWTH)), self._seed))
            self._made += len(self.parts[-1])
        whole = self.parts[0] if len(self.parts) == 1 else Concatenation(self.parts)
        return _Slice(whole, self.position, len(whole)) if self.position else whole


class _View(Dataset):
    """Presents a selection of another source's samples, which a subclass defines by `_in_source`."""

    def __init__(self, source: SampleSource, length: int) -> None:
        self._source, self._length = source, length
        self.pad_id: int = getattr(source, "pad_id", 0)

    @abc.abstractmethod
    def _in_source(self, indices: np.ndarray) -> np.ndarray:
        """Returns the indices that these samples have in the source."""

    def __len__(self) -> int:
        return self._length

    def batch(self, indices: np.ndarray) -> Batch:
        """Returns these samples."""
        return self._source.batch(self._in_source(checked_indices(indices, len(self))))

    def prefetch(self, indices: np.ndarray) -> None:
        """Tells the source which of its samples these are."""
        prefetch(self._source, self._in_source(indices))


class _Slice(_View):
    """The samples of a source from `start` to `stop`."""

    def __init__(self, source: SampleSource, start: int, stop: int) -> None:
        super().__init__(source, stop - start)
        self._start = start

    def _in_source(self, indices: np.ndarray) -> np.ndarray:
        return self._start + indices


class _Shuffled(_View):
    """The samples of a source in a sampler's order."""

    def __init__(self, source: SampleSource, sampler: Sampler) -> None:
        super().__init__(source, len(source))
        self._sampler = sampler

    def _in_source(self, indices: np.ndarray) -> np.ndarray:
        return self._sampler.at(indices)


class _Unseen(_View):
    """The samples of one corpus that a shuffled phase did not reach."""

    def __init__(self, source: SampleSource, unseen: CachedArrays, number: int) -> None:
        self._unseen, (self._start, stop) = unseen, unseen["bounds"][number : number + 2].tolist()
        super().__init__(source, stop - self._start)

    def _in_source(self, indices: np.ndarray) -> np.ndarray:
        return self._unseen["items"][self._start + indices].astype(np.int64) % len(
            self._source
        )  # As in `Blend`.


class _Absent(Dataset):
    """Takes the place of an earlier phase whose corpus is no longer given."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def batch(self, indices: np.ndarray) -> Batch:
        """Raises, since these samples cannot be read."""
        raise DataError(
            "These samples are from an earlier blend, with a dataset that is left out now. Give that dataset a "
            "weight above 0 to see them."
        )
