"""The phases of a pretraining run's blend: what it has drawn, and what it draws under its present weights."""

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
        self.files, self.records, self._present = list(files), list(records), len(files)
        self._by_size = defaultdict(list)
        for number, file in enumerate(files):
            self._by_size[file.size].append(number)

    def drawn_from(self) -> set[int]:
        """Returns the numbers of the datasets that the recorded phases have."""
        return {number for record in self.records for number in self._numbered(record)}

    def go_on(self, weights: Sequence[float], consumed: int, total: int) -> None:
        """Starts a phase with the present files and these weights after `consumed` samples, unless the last has them.

        `total` is the number of samples at which the run ends.
        """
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
            number = next((n for n in candidates if n not in weights and self.files[n].is_same(file)), None)
            if number is None:
                candidates.append(number := len(self.files))
                self.files.append(file)
            weights[number] = weight
        return weights


def _is_same_blend(one: dict[int, float], other: dict[int, float]) -> bool:
    """Returns whether two blends have the same datasets in the same proportions."""
    scale = sum(one.values()) / sum(other.values())
    return one.keys() == other.keys() and all(math.isclose(one[key], other[key] * scale) for key in one)
