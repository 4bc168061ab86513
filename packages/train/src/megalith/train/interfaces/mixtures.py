"""Orders the rows after `data.restart`, so that each file first gives those that the run has not seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megalith.indexed_data import Concatenation, Mixture, Sampler
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.checkpoint.progress import MixtureRecord
from megalith.train.migrations.resuming import recover_mixture

_Seen = dict[tuple[str | None, int], np.ndarray]
"""For each file, by its digest and its length, how often each row was visited since the last whole epoch."""


def recorded_mixtures(checkpoint: Checkpoint, present: MixtureRecord) -> list[MixtureRecord]:
    """Returns the mixtures that a checkpoint's run has drawn from, oldest first. `present` is the resumed run's."""
    if checkpoint.progress.mixtures:
        return checkpoint.progress.mixtures
    lengths = {file.digest: length for file, length in zip(present.files, present.lengths, strict=True)}
    fields = recover_mixture(checkpoint, lengths)
    return [MixtureRecord(**fields)] if fields else []


class UnseenFirst:
    """Gives the order of the last of some mixtures. It differs from the sampler's in the first epoch only."""

    def __init__(self, sampler: Sampler, mixtures: Sequence[MixtureRecord]) -> None:
        seen: _Seen = {}
        for mixture in mixtures[:-1]:
            _note_visits(mixture, seen)
        self._sampler, self._instead = sampler, _substitutes(mixtures[-1], _source_of(mixtures[-1]), seen)

    def take(self, position: int, size: int) -> tuple[np.ndarray, int]:
        """Returns the indices of the batch at a position, and the position that follows it."""
        indices, after = self._sampler.take(position, size)
        return self._instead[indices] if after <= self._sampler.length else indices, after


def _source_of(mixture: MixtureRecord) -> Mixture | Concatenation:
    """Returns a source that has the mixture's order, but no data."""
    rows: list[Any] = [range(length) for length in mixture.lengths]
    if mixture.probabilities is None:
        return Concatenation(rows)
    return Mixture(rows, mixture.probabilities, seed=mixture.seed)


def _drawn_files(mixture: MixtureRecord) -> list[tuple[DataFile, int]]:
    """Returns the files that the mixture draws from, with their lengths, numbered as `locate` numbers them."""
    chances = mixture.probabilities or mixture.lengths
    files = zip(mixture.files, mixture.lengths, chances, strict=True)
    return [(file, length) for file, length, chance in files if chance or mixture.probabilities is None]


def _epoch(mixture: MixtureRecord, length: int, epoch: int) -> np.ndarray:
    """Returns the indices of one epoch of the mixture, in their order."""
    sampler = Sampler(length, kind="cyclic" if mixture.shuffle else "single", seed=mixture.seed)
    return sampler.at(np.arange(length), epoch)


def _note_visits(mixture: MixtureRecord, seen: _Seen) -> None:
    """Adds to `seen` the rows that the run visited before it left this mixture."""
    source = _source_of(mixture)
    epoch, offset = divmod(mixture.position, len(source))
    indices = _epoch(mixture, len(source), epoch)[:offset]
    owners, rows = source.locate(indices if epoch else _substitutes(mixture, source, seen)[indices])
    for number, (file, length) in enumerate(_drawn_files(mixture)):
        earlier = 0 if epoch else seen.get((file.digest, length), 0)
        seen[file.digest, length] = earlier + np.bincount(rows[owners == number], minlength=length)


def _substitutes(mixture: MixtureRecord, source: Mixture | Concatenation, seen: _Seen) -> np.ndarray:
    """Returns, for each index of the source, the index of the same file to read in its place in the first epoch."""
    order, instead = _epoch(mixture, len(source), 0), np.arange(len(source))
    owners, rows = source.locate(order)
    for number, (file, length) in enumerate(_drawn_files(mixture)):
        if (visits := seen.get((file.digest, length))) is not None:
            places = np.flatnonzero(owners == number)
            firsts = places[np.sort(np.unique(rows[places], return_index=True)[1])]
            unseen_first = firsts[np.argsort(visits[rows[firsts]], kind="stable")]
            instead[order[places]] = order[np.resize(unseen_first, len(places))]
    return instead
