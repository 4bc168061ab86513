"""The phases of a pretraining run's blend: what it has drawn, and what its settings draw from now on."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from megalith.indexed_data import BlendPhase
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.checkpoint.progress import BlendRecord


class BlendHistory:
    """Keeps the phases of a blend, and gives each dataset a number by its content, whatever its name.

    The run's present `files` have the first numbers. The datasets that have left the blend follow.
    """

    def __init__(self, files: Sequence[DataFile], records: Sequence[BlendRecord]) -> None:
        self.files, self.records = list(files), list(records)
        self._by_size, self._by_digest = defaultdict(list), defaultdict(list)
        for number, file in enumerate(files):
            self._by_size[file.size].append(number)
            self._by_digest[file.digest].append(number)

    def drawn_from(self) -> set[int]:
        """Returns the numbers of the datasets that the recorded phases have."""
        return {number for record in self.records for number in self._numbered(record)}

    def go_on(self, schedule: Sequence[tuple[int, Sequence[float]]], request: int) -> None:
        """Replaces the phases that lie ahead by those of the schedule, and starts none where the blend stays the same.

        The schedule has each phase's first sample and a weight for each present file. Its first phase starts now. If
        that has only new corpora, they are shuffled for `request` samples, as they would be in a new run.
        """
        now = schedule[0][0]
        # A new shuffle that a checkpoint has already planned stays, as long as the blend does.
        self.records = [record for record in self.records if record.start <= now or record.request]
        for start, weights in schedule:
            blend = {number: weight for number, weight in enumerate(weights) if weight}
            if not (self.records and _is_same_blend(self._numbered(self.records[-1]), blend)):
                self.records = [record for record in self.records if record.start < start]
                is_new = start == now and not self.drawn_from() & blend.keys()
                files = [self.files[number] for number in blend]
                self.records.append(BlendRecord(start, files, [*blend.values()], request if is_new else None))
        # The files may have moved, or may have gained a digest or a checksum.
        self.records = [
            replace(record, files=[self.files[number] for number in self._numbered(record)])
            for record in self.records
        ]

    def phases(self, total: int) -> list[BlendPhase]:
        """Returns the phases as `BlendPlan` takes them, for a run that ends after `total` samples."""
        bounds = [*(min(record.start, total) for record in self.records), total]
        return [
            BlendPhase(self._numbered(record), stop - start, record.request, record.seed_number)
            for record, (start, stop) in zip(self.records, itertools.pairwise(bounds), strict=True)
        ]

    def _numbered(self, record: BlendRecord) -> dict[int, float]:
        """Returns a phase's weights by dataset number. One that is listed twice gets two numbers, as in Megatron."""
        weights: dict[int, float] = {}
        for file, weight in zip(record.files, record.weights, strict=True):
            candidates = self._by_size[file.size]
            # Thousands of shards may have one size, so those with this digest are tried first.
            likely_first = itertools.chain(self._by_digest[file.digest], candidates)
            number = next((n for n in likely_first if n not in weights and self.files[n].is_same(file)), None)
            if number is None:
                candidates.append(number := len(self.files))
                self.files.append(file)
            weights[number] = weight
        return weights


def _is_same_blend(one: dict[int, float], other: dict[int, float]) -> bool:
    """Returns whether two blends have the same datasets in the same proportions."""
    scale = sum(one.values()) / sum(other.values())
    return one.keys() == other.keys() and all(math.isclose(one[key], other[key] * scale) for key in one)
