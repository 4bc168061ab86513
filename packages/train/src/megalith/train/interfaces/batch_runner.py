"""Runs a whole model over rows, batch by batch, for `test` and `predict`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from megalith.models import prepare_batch

if TYPE_CHECKING:
    from megalith.parallel import Axis

ProgressCallback = Callable[[int, int], object]
"""A function that is called with the number of rows that are done, and their total."""

Lengths = Sequence[int] | np.ndarray

# A CPU is fastest while a batch's activations stay in its cache.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}

T = TypeVar("T")


@dataclass(frozen=True)
class BatchRunner:
    """A loaded model, and the ranks that share its batches. Every rank must make the same calls."""

    model: Any
    device: torch.device
    batch_size: int | None = None
    """The rows in a batch. None fills each batch with a number of tokens that suits the device."""
    dtype: torch.dtype = torch.float32
    progress: ProgressCallback | None = None
    ranks: "Axis | None" = None

    @property
    def is_first_rank(self) -> bool:
        """Returns whether this process is the one that should log."""
        return self.ranks is None or self.ranks.rank == 0

    @property
    def world_size(self) -> int:
        """Returns how many ranks share the rows."""
        return self.ranks.size if self.ranks else 1

    def counter(self, total: int) -> Callable[[float], None]:
        """Returns a function that adds finished rows of this rank's to the progress, for work that outlasts a batch."""
        done = 0.0

        def add(rows: float) -> None:
            nonlocal done
            done += rows * self.world_size  # The other ranks go at about the same pace.
            if self.progress:
                self.progress(min(round(done), total), total)

        return add

    def without_progress(self) -> Self:
        """Returns a runner that reports no progress, for a quick pass that comes before a slow one."""
        return replace(self, progress=None)

    def with_default_batch_size(self, size: int) -> Self:
        """Returns a runner whose batches have this many rows, unless the user has chosen another size."""
        return replace(self, batch_size=self.batch_size or size)

    def batches(self, lengths: Lengths) -> list[np.ndarray]:
        """Returns the row numbers of each batch. The longest rows come first, so there is hardly any padding."""
        order = np.argsort(-np.asarray(lengths), kind="stable")
        batches, start = [], 0
        while start < len(order):
            longest = max(1, lengths[order[start]])
            size = self.batch_size or max(1, _BATCH_TOKENS[self.device.type] // longest)
            batches.append(order[start : start + size])
            start += size
        return batches

    def map(self, work: Callable[[np.ndarray], T], batches: Sequence[np.ndarray]) -> list[T]:
        """Returns `work(batch)` for each batch, without gradients. The ranks take turns, and each gets all results."""
        rank, world_size = (self.ranks.rank, self.ranks.size) if self.ranks else (0, 1)
        rows_done = np.cumsum([len(batch) for batch in batches])
        results = []
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
            for number in range(rank, len(batches), world_size):
                results.append(work(batches[number]))
                if self.progress:
                    self.progress(int(rows_done[number]), int(rows_done[-1]))
        by_rank = self.ranks.gather(results) if self.ranks else [results]
        return [by_rank[number % world_size][number // world_size] for number in range(len(batches))]

    def map_rows(self, work: Callable[[np.ndarray], Iterable[T]], lengths: Lengths) -> list[T]:
        """Returns a result for each row, in the rows' order. `work` takes a batch's row numbers, and gives theirs."""
        return self.map_shares(work, self.batches(lengths))

    def map_shares(self, work: Callable[[np.ndarray], Iterable[T]], batches: Sequence[np.ndarray]) -> list[T]:
        """Does what `map_rows` does, on batches of the caller's choice, which together have each row once."""
        by_row: dict[int, T] = {}
        for rows, results in zip(batches, self.map(lambda rows: list(work(rows)), batches), strict=True):
            by_row.update(zip(rows.tolist(), results, strict=True))
        return [by_row[row] for row in range(len(by_row))]

    def prepare(self, batch: Mapping[str, np.ndarray]) -> tuple[dict[str, Tensor], dict[str, int]]:
        """Returns the model's inputs on the device, and how many terms each of its losses has."""
        inputs, counts = prepare_batch(self.model.config, batch)
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}, counts

    def token_loss(self, batch_of: Callable[[np.ndarray], Any], lengths: Lengths) -> tuple[float, int]:
        """Returns the summed loss of the predicted tokens, and their number. `batch_of` takes row numbers."""

        def loss_of(rows: np.ndarray) -> tuple[float, int]:
            inputs, counts = self.prepare(batch_of(rows))
            return float(self.model(**inputs)["token_loss"]), counts["token_loss"]

        results = self.map(loss_of, self.batches(lengths))
        return sum(loss for loss, _ in results), sum(count for _, count in results)
