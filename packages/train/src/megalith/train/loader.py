"""Builds each rank's micro-batches in the background."""

import sys
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from megalith.indexed_data import SampleSource
from megalith.models import ModelConfig, prepare_batch
from megalith.parallel import World
from megalith.train.flops import token_counts
from megalith.train.signals import ignore_stop_signals

_BATCHES_AHEAD = 2

_Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class RankBatch:
    """One rank's share of a global batch."""

    micro_batches: list[dict[str, Tensor]]
    """The model's inputs, on the host. Every rank has equally many."""
    counts: Counter[str]
    """How many terms each loss has in them."""
    tokens: Counter[str]
    """As `token_counts` gives them."""


def load_batches(
    source: SampleSource,
    batches: Iterable[np.ndarray],
    micro_size: int,
    model: ModelConfig,
    world: World,
    workers: int = 0,
    fixed_shapes: bool = False,
) -> Generator[RankBatch]:
    """This rank's share of each global batch of sample indices, in order. Close it when leaving early."""
    shares = _Shares(source, micro_size, world)
    arrays: Iterator[list[_Arrays] | Exception] = map(shares.__getitem__, batches)
    if workers:
        loader = DataLoader(
            shares,
            batch_size=None,
            sampler=batches,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=ignore_stop_signals,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # Otherwise it draws from the one that dropout uses.
        )
        arrays = iter(loader)

    def prepare_next() -> RankBatch | None:
        share = next(arrays, None)
        if isinstance(share, Exception):
            raise share
        return (
            None if share is None else _prepare(share, model, fixed_shapes, pin=world.device.type == "cuda")
        )

    try:
        # A new thread starts on GPU 0, where pinning memory would make a context for every rank.
        use_own_gpu = partial(torch.cuda.set_device, world.device) if world.device.type == "cuda" else None
        with ThreadPoolExecutor(1, "loader", use_own_gpu) as thread:
            ahead = deque(thread.submit(prepare_next) for _ in range(_BATCHES_AHEAD))
            while (batch := ahead.popleft().result()) is not None:
                ahead.append(thread.submit(prepare_next))
                yield batch
    finally:
        arrays = iter(())  # Ends the loader processes now, even if a traceback keeps this frame alive.


class _Shares(Dataset[list[_Arrays] | Exception]):
    def __init__(self, source: SampleSource, micro_size: int, world: World) -> None:
        self._source, self._micro_size, self._rank, self._ranks = (
            source,
            micro_size,
            world.data.rank,
            world.data.size,
        )

    def __getitem__(self, indices: np.ndarray) -> list[_Arrays] | Exception:
        """A user's error is returned, since a loader process would wrap it in a traceback."""
        per_rank = -(-len(indices) // (self._micro_size * self._ranks))
        pieces = np.array_split(indices, per_rank * self._ranks)[self._rank :: self._ranks]
        try:
            return [self._source.batch(piece) if len(piece) else self._filler(indices) for piece in pieces]
        except Exception as error:
            if getattr(error, "is_user_error", False):
                return error
            raise

    def _filler(self, indices: np.ndarray) -> _Arrays:
        """A row that counts for nothing, so that a rank with no samples still takes part in the step."""
        row = self._source.batch(indices[:1])
        return {
            name: np.full_like(values, -1) if name.endswith("labels") else values
            for name, values in row.items()
        }


def _unchanged(share: object) -> object:
    return share


def _prepare(share: list[_Arrays], model: ModelConfig, fixed_shapes: bool, *, pin: bool) -> RankBatch:
    batch = RankBatch([], Counter(), token_counts(share))
    for arrays in share:
        inputs, counts = prepare_batch(model, arrays, fixed_shapes=fixed_shapes)
        batch.micro_batches.append(
            {name: value.pin_memory() if pin else value for name, value in inputs.items()}
        )
        batch.counts.update(counts)
    return batch
