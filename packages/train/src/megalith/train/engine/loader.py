"""Builds each rank's micro-batches in the background."""

import sys
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from megalith.indexed_data import prefetch
from megalith.parallel import Axis, World
from megalith.train.config.run import RunConfig
from megalith.train.devices import pinned_for, use_in_this_thread
from megalith.train.engine.signals import ignore_stop_signals
from megalith.train.errors import TrainError, is_user_error
from megalith.train.interfaces.data import Samples
from megalith.train.interfaces.importing import blame
from megalith.train.interfaces.joint_loss import LOSS, JointBatch, JointSamples
from megalith.train.interfaces.simple import DatasetItems
from megalith.train.model.frozen import frozen_inputs
from megalith.train.preflight.job import Job

_BATCHES_AHEAD = 2


@dataclass(frozen=True)
class RankBatch:
    """Holds one rank's share of a global batch."""

    fillers: int
    """How many of the last micro-batches are there only so that every rank has equally many."""
    micro_batches: list[Mapping[str, Any]] = field(default_factory=list)
    """The model's inputs, on the host."""
    counts: Counter[str] = field(default_factory=Counter)
    """How many terms each loss has in them."""
    work: Counter[str] = field(default_factory=Counter)
    """The spec's, and `samples`."""
    joint: JointBatch | None = None
    """The whole global batch, if its loss depends on all of it."""
    samples: range = range(0)
    """The samples of `joint` whose loss this rank computes."""
    exact: list[Mapping[str, Any]] = field(default_factory=list)
    """If the micro-batches are rounded for CUDA graphs, what they were before."""

    @property
    def replayable(self) -> int:
        """Returns how many micro-batches are rounded, which is all or none."""
        return len(self.exact)


class _Piece(NamedTuple):
    """One micro-batch, with the number of samples in it."""

    batch: Any
    samples: int
    """Its rows, or 0 for a filler."""


class _Share(NamedTuple):
    """One rank's micro-batches. The other fields are as in `RankBatch`."""

    pieces: list[_Piece]
    joint: JointBatch | None = None
    samples: range = range(0)


def load_training(
    job: Job, world: World, batches: Iterable[np.ndarray], rounds: bool = False
) -> Generator[RankBatch]:
    """Does what `load_batches` does, for the job's training samples."""
    config = job.config
    return load_batches(
        job,
        world,
        job.samples,
        batches,
        config.batch.micro_size,
        config.data.workers,
        rounds,
        is_training=True,
    )


def load_batches(
    job: Job,
    world: World,
    source: Samples,
    batches: Iterable[np.ndarray],
    micro_size: int,
    workers: int = 0,
    rounds: bool = False,
    *,
    is_training: bool = False,
) -> Generator[RankBatch]:
    """Yields this rank's share of each global batch of sample indices, in order. Close it when leaving early.

    With `rounds`, the micro-batches are rounded for CUDA graphs.
    """
    shares = _Shares(source, micro_size, world, job.config)
    pieces: Iterator[_Share | Exception] = map(shares.__getitem__, batches)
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
        pieces = iter(loader)

    def prepare_next() -> RankBatch | None:
        """Returns the next prepared batch, or None at the end. An error from building it is raised here."""
        share = next(pieces, None)
        if isinstance(share, Exception):
            raise share
        return None if share is None else _prepare(share, job, rounds, world.device, is_training)

    try:
        if isinstance(source, DatasetItems) and not workers:
            yield from iter(prepare_next, None)
            return
        with ThreadPoolExecutor(1, "loader", use_in_this_thread, (world.device,)) as thread:
            ahead = deque(thread.submit(prepare_next) for _ in range(_BATCHES_AHEAD))
            while (batch := ahead.popleft().result()) is not None:
                ahead.append(thread.submit(prepare_next))
                yield batch
    finally:
        pieces = iter(())  # Ends the loader processes now, even if a traceback keeps this frame alive.


class _Shares(Dataset[_Share | Exception]):
    """Cuts a global batch into micro-batches, which the data-parallel ranks take in turn."""

    def __init__(self, source: Samples, micro_size: int, world: World, config: RunConfig) -> None:
        self._source, self._micro_size, self._config = source, micro_size, config
        self._replicas = Axis(world.data.rank, world.data.size)  # A loader process cannot have its group.

    def __getitem__(self, indices: np.ndarray) -> _Share | Exception:
        """Returns this rank's share, or a user's error, which a loader process would wrap in a traceback."""
        source, rank, ranks = self._source, self._replicas.rank, self._replicas.size
        count = -(-len(indices) // (self._micro_size * ranks)) * ranks
        try:
            if isinstance(source, JointSamples):
                joint = source.joint_batch(indices, count)
                own = [*enumerate(joint.sizes)][rank::ranks]
                batches = [_Piece(joint.micro_batch(number if size else 0), size) for number, size in own]
                return _Share(batches, joint, self._replicas.part(len(indices)))
            pieces = np.array_split(indices, count)
            prefetch(source, np.concatenate(pieces[rank::ranks]))
            return _Share(
                [
                    _Piece(source.batch(piece if len(piece) else pieces[0]), len(piece))
                    for piece in pieces[rank::ranks]
                ]
            )
        except Exception as error:
            if is_user_error(blamed := blame(error, self._config)):
                return blamed
            raise


def _unchanged(share: object) -> object:
    return share


def _prepare(share: _Share, job: Job, rounds: bool, device: torch.device, is_training: bool) -> RankBatch:
    """Turns a rank's micro-batches into the model's inputs, and counts their terms and their work."""
    spec = job.spec
    batch = RankBatch(
        sum(not piece.samples for piece in share.pieces), joint=share.joint, samples=share.samples
    )
    for piece in share.pieces:
        inputs, counts, work = (spec.prepare if is_training else spec.prepare_evaluation)(piece.batch)
        if rounds:
            batch.exact.append(inputs)
            inputs = spec.rounded(inputs, job.task.sample_length)
        if spec.frozen_models:
            round_to = job.task.sample_length if rounds else None
            inputs = {**inputs, **frozen_inputs(spec, piece.batch, is_training, round_to)}
        if counts.keys() != set(spec.losses) or work.keys() != set(spec.work):
            raise TrainError(
                f"{spec.name} prepares counts of {[*counts]} and work of {[*work]}, but declares the losses "
                f"{[*spec.losses]} and the work {[*spec.work]}."
            )
        batch.micro_batches.append(pinned_for(device, inputs))
        if piece.samples:
            batch.counts.update(counts)
            batch.work.update(work, samples=piece.samples)
    if share.joint:  # Its micro-batches' rows are not its samples.
        batch.counts[LOSS] = batch.work["samples"] = len(share.samples)
    return batch
