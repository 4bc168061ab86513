"""The phases of a pretraining run's blend: what it has drawn, and what it draws under its present weights."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from megalith.indexed_data import BlendPhase
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.data_files import DataFile, recorded_count
from megalith.train.checkpoint.progress import BlendRecord


def recorded_blends(checkpoint: Checkpoint) -> list[BlendRecord]:
    """Earlier releases recorded none. They had one set of weights, and started anew with each request."""
    progress, files = checkpoint.progress, checkpoint.data
    if progress.blends:
        return progress.blends
    given = checkpoint.config["data"].get("weights")
    weights = [*filter(None, given)] if given else [float(recorded_count(file)) for file in files]
    if len(weights) != len(files) or checkpoint.config["data"]["kind"] != "indexed":
        return []
    origin = progress.consumed_samples - progress.data_position
    starts = itertools.accumulate(progress.sample_requests, initial=origin)
    return [
        BlendRecord(start, files, weights, request, number)
        for number, (start, request) in enumerate(zip(starts, progress.sample_requests, strict=False))
    ]


class BlendHistory:
    """Numbers the corpora by their content. The run's present `files` come first, and then those that it has left."""

    def __init__(self, files: Sequence[DataFile], records: Sequence[BlendRecord]) -> None:
        self.files, self.records, self._present = list(files), list(records), len(files)
        self._by_size = defaultdict(list)
        for number, file in enumerate(files):
            self._by_size[file.size].append(number)

    def drawn_from(self) -> set[int]:
        """The corpora that the records have."""
        return {number for record in self.records for number in self._numbered(record)}

    def go_on(self, weights: Sequence[float], consumed: int, total: int) -> None:
        """Draws from the present files with these weights, from so many consumed samples up to the total."""
        present = dict(enumerate(weights))
        if not (self.records and _is_same_blend(self._numbered(self.records[-1]), present)):
            self.records = [record for record in self.records if record.start < consumed]
            # Corpora that are all new start as they would in a new run.
            request = None if self.drawn_from() & present.keys() else total - consumed
            self.records.append(BlendRecord(consumed, self.files[: self._present], list(weights), request))
        # The files may have moved, or may have gained a digest or a checksum.
        self.records = [
            replace(record, files=[self.files[number] for number in self._numbered(record)])
            for record in self.records
        ]

    def phases(self, total: int) -> list[BlendPhase]:
        """For a run that ends after so many samples."""
        bounds = [*(min(record.start, total) for record in self.records), total]
        return [
            BlendPhase(self._numbered(record), stop - start, record.request, record.seed_number)
            for record, (start, stop) in zip(self.records, itertools.pairwise(bounds), strict=True)
        ]

    def _numbered(self, record: BlendRecord) -> dict[int, float]:
        """Its weights by corpus. A dataset that a blend lists twice is two corpora, as it is upstream."""
        weights: dict[int, float] = {}
        for file, weight in zip(record.files, record.weights, strict=True):
            candidates = self._by_size[file.size]
            number = next((n for n in candidates if n not in weights and self.files[n].is_same(file)), None)
            if number is None:
                candidates.append(number := len(self.files))
                self.files.append(file)
            weights[number] = weight
        return weights


def _is_same_blend(one: dict[int, float], other: dict[int, float]) -> bool:
    scale = sum(one.values()) / sum(other.values())
    return one.keys() == other.keys() and all(math.isclose(one[key], other[key] * scale) for key in one)
