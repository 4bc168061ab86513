"""After a restart on other files or probabilities, a file gives the rows that the run has not seen first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megalith.indexed_data import Concatenation, Mixture, Sampler, temperature_probabilities
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.data_files import DataFile, recorded_count
from megalith.train.checkpoint.progress import MixtureRecord

_Seen = dict[tuple[str | None, int], np.ndarray]
"""For each file, by its digest and its length, how often each row was visited since the last whole epoch."""


def recorded_mixtures(checkpoint: Checkpoint, present: MixtureRecord) -> list[MixtureRecord]:
    """Earlier releases recorded none, but their settings tell how the built-in tasks mixed."""
    if checkpoint.progress.mixtures:
        return checkpoint.progress.mixtures
    data, files = checkpoint.config["data"], checkpoint.data
    known = {file.digest: length for file, length in zip(present.files, present.lengths, strict=True)}
    lengths = [known.get(file.digest) or recorded_count(file) for file in files]
    if not all(lengths) or data["kind"] not in ("chat", "pairs"):
        return []
    probabilities = data["probabilities"]
    if data["kind"] == "pairs":
        probabilities = probabilities or temperature_probabilities(lengths, data["temperature"])
        probabilities = probabilities if len(files) > 1 else None
    return [MixtureRecord(files, lengths, probabilities, checkpoint.config["seed"], data["shuffle"])]


class UnseenFirst:
    """The order of the last of these mixtures. Only its first epoch differs from the sampler's."""

    def __init__(self, sampler: Sampler, mixtures: Sequence[MixtureRecord]) -> None:
        seen: _Seen = {}
        for mixture in mixtures[:-1]:
            _note_visits(mixture, seen)
        self._sampler, self._instead = sampler, _substitutes(mixtures[-1], _source_of(mixtures[-1]), seen)

    def take(self, position: int, size: int) -> tuple[np.ndarray, int]:
        indices, after = self._sampler.take(position, size)
        return self._instead[indices] if after <= self._sampler.length else indices, after


def _source_of(mixture: MixtureRecord) -> Mixture | Concatenation:
    """One that has the same order, and no data."""
    rows: list[Any] = [range(length) for length in mixture.lengths]
    if mixture.probabilities is None:
        return Concatenation(rows)
    return Mixture(rows, mixture.probabilities, seed=mixture.seed)


def _drawn_files(mixture: MixtureRecord) -> list[tuple[DataFile, int]]:
    """With their lengths, and numbered as `locate` numbers them."""
    chances = mixture.probabilities or mixture.lengths
    files = zip(mixture.files, mixture.lengths, chances, strict=True)
    return [(file, length) for file, length, chance in files if chance or mixture.probabilities is None]


def _epoch(mixture: MixtureRecord, length: int, epoch: int) -> np.ndarray:
    sampler = Sampler(length, kind="cyclic" if mixture.shuffle else "single", seed=mixture.seed)
    return sampler.at(np.arange(length), epoch)


def _note_visits(mixture: MixtureRecord, seen: _Seen) -> None:
    source = _source_of(mixture)
    epoch, offset = divmod(mixture.position, len(source))
    indices = _epoch(mixture, len(source), epoch)[:offset]
    owners, rows = source.locate(indices if epoch else _substitutes(mixture, source, seen)[indices])
    for number, (file, length) in enumerate(_drawn_files(mixture)):
        earlier = 0 if epoch else seen.get((file.digest, length), 0)
        seen[file.digest, length] = earlier + np.bincount(rows[owners == number], minlength=length)


def _substitutes(mixture: MixtureRecord, source: Mixture | Concatenation, seen: _Seen) -> np.ndarray:
    """For each index of the source, the one to read in its place in the first epoch. It is of the same file."""
    order, instead = _epoch(mixture, len(source), 0), np.arange(len(source))
    owners, rows = source.locate(order)
    for number, (file, length) in enumerate(_drawn_files(mixture)):
        if (visits := seen.get((file.digest, length))) is not None:
            places = np.flatnonzero(owners == number)
            firsts = places[np.sort(np.unique(rows[places], return_index=True)[1])]
            unseen_first = firsts[np.argsort(visits[rows[firsts]], kind="stable")]
            instead[order[places]] = order[np.resize(unseen_first, len(places))]
    return instead
