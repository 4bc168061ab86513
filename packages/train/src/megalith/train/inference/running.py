"""Runs a whole model over batches, which any other ranks share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from megalith.models import prepare_batch
from megalith.train.tasks.labelled.rows import TokenRows

if TYPE_CHECKING:
    from megalith.parallel import Axis

Progress = Callable[[int, int], object]
"""Is told how many rows are done, and their total."""

# A CPU is fastest while a batch's activations stay in its cache.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}

T = TypeVar("T")


@dataclass(frozen=True)
class Running:
    model: Any
    device: torch.device
    batch_size: int | None = None
    """Rows; None fills each batch with a number of tokens that suits the device."""
    dtype: torch.dtype = torch.float32
    progress: Progress | None = None
    ranks: "Axis | None" = None

    def batches(self, lengths: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        """The rows' numbers, longest first, so that there is hardly any padding."""
        order, found, start = np.argsort(-np.asarray(lengths), kind="stable"), [], 0
        while start < len(order):
            size = self.batch_size or max(1, _BATCH_TOKENS[self.device.type] // max(1, lengths[order[start]]))
            found.append(order[start : start + size])
            start += size
        return found

    def map(self, work: Callable[[np.ndarray], T], batches: Sequence[np.ndarray]) -> list[T]:
        """The ranks take turns, and each gets all results."""
        rank, size = (self.ranks.rank, self.ranks.size) if self.ranks else (0, 1)
        ends, own = np.cumsum([len(batch) for batch in batches]), []
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
            for number in range(rank, len(batches), size):
                own.append(work(batches[number]))
                if self.progress:
                    self.progress(int(ends[number]), int(ends[-1]))
        shares = self.ranks.gather(own) if self.ranks else [own]
        return [shares[number % size][number // size] for number in range(len(batches))]

    def prepared(self, batch: Mapping[str, np.ndarray]) -> tuple[dict[str, Tensor], dict[str, int]]:
        inputs, counts = prepare_batch(self.model.config, batch)
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}, counts

    def token_loss(self, batch_of: Callable[[np.ndarray], Any], lengths: np.ndarray) -> tuple[float, int]:
        """The summed loss of the predicted tokens, and their number."""

        def work(rows: np.ndarray) -> tuple[float, int]:
            inputs, counts = self.prepared(batch_of(rows))
            return float(self.model(**inputs)["token_loss"]), counts["token_loss"]

        found = self.map(work, self.batches(lengths))
        return sum(loss for loss, _ in found), sum(count for _, count in found)

    def head_outputs(
        self, rows: TokenRows, reduce: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[list[np.ndarray], float]:
        """Returns what `reduce` keeps of each row's logits, and the mean loss."""

        def work(indices: np.ndarray) -> tuple[np.ndarray, float, int]:
            inputs, counts = self.prepared(rows.batch(indices))
            logits = self.model.predict(inputs)
            return (
                reduce(logits.cpu().numpy()),
                float(self.model.head.loss(logits, inputs["labels"])),
                counts["task_loss"],
            )

        batches = self.batches(rows.lengths)
        outputs, losses, counts = zip(*self.map(work, batches), strict=True)
        return rows.by_row(outputs, np.concatenate(batches)), sum(losses) / max(1, sum(counts))
