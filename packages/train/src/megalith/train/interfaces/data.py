"""What a task trains on: its samples, their order, and where an epoch ends."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from megalith.indexed_data import Concatenation, Mixture, Sampler
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.checkpoint.progress import MixtureRecord, Progress
from megalith.train.config.run import RunConfig
from megalith.train.config.task_settings import EpochData
from megalith.train.interfaces.mixtures import UnseenFirst, recorded_mixtures

EpochRule = Literal["stream", "drop_last", "keep_last"]


class Samples(Protocol):
    """Numbered samples, such as the sample classes of `megalith.indexed_data`."""

    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray) -> Any:
        """What the spec's `prepare` takes. It runs in the background, and must depend on the indices alone."""


class Order(Protocol):
    """Such as `megalith.indexed_data.Sampler`."""

    def take(self, position: int, size: int) -> tuple[np.ndarray, int]:
        """The indices of the batch at a position, and the next position."""


class Portion(NamedTuple):
    """What one corpus gives to one split: a row of the table that `check` prints."""

    name: str
    samples: int
    """In one pass."""
    share: float
    """Of the samples that are drawn from the split."""
    documents: int | None = None
    tokens: int | None = None
    drawn: int | None = None
    """How many samples the run takes from it, where that does not follow from the share."""


class TrainingData(ABC):
    """Most tasks need only `Rows`."""

    epoch_rule: EpochRule
    """stream: batches run on across epochs. Otherwise, what becomes of an epoch's last, short batch."""
    files: Sequence[DataFile]
    """A resume is refused if their digests have changed, unless the data `goes_on_from` its checkpoint."""

    @abstractmethod
    def epoch_length(self) -> int:
        """Samples in one pass."""

    @abstractmethod
    def samples(self, requests: Sequence[int]) -> tuple[Samples, Order]:
        """For a stream, `requests` are the sizes of the run's segments: each longer run adds one."""

    @abstractmethod
    def order_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Of some dotted fields, those that decide which sample a position stands for, as far as they do."""

    def goes_on_from(self, earlier: Checkpoint) -> bool:
        """Whether each file keeps a position of its own, so that a resume may add, remove or reweigh some."""
        return False

    def settle(self, progress: Progress, earlier: Checkpoint | None, total_samples: int) -> None:  # noqa: B027
        """Is told where the run starts and ends, before `samples` and `portions`. It may add to `progress`."""

    def portions(self) -> list[Portion]:
        return [Portion(", ".join(file.name for file in self.files), self.epoch_length(), 1.0)]

    def check(self) -> None:  # noqa: B027
        """Raises what `samples` would, without its cost."""

    def trained_tokens(self, earlier: Checkpoint | None) -> dict[str, int]:
        """As in a checkpoint, for this run and the earlier one that it resumes. Raises if it would score those."""
        return {}

    def departs_from_first_release(self) -> bool:
        """Whether that release, which misread some data, drew other samples from these files."""
        return False


class Rows(TrainingData):
    """A fixed number of samples, visited epoch by epoch as `data.shuffle` and `data.drop_last` say.

    Without `files`, a resume notices only a change in their number. With `shard_sizes`, only so many are used,
    and shuffling keeps to one shard at a time. `shaped_by` are further fields that decide what a row is.
    After `data.restart`, a file's unseen rows come first, if it is the only one, or a part of a `Mixture` or a
    `Concatenation` that has a part for each of `files`.
    """

    def __init__(
        self,
        source: Samples,
        config: RunConfig,
        files: Sequence[DataFile] = (),
        *,
        shard_sizes: Sequence[int] | None = None,
        shaped_by: Sequence[str] = (),
    ) -> None:
        assert isinstance(config.data, EpochData)
        self._source, self._shaped_by = source, shaped_by
        self._is_sharded, self._mixtures = shard_sizes is not None, list[MixtureRecord]()
        length = len(source) if shard_sizes is None else sum(shard_sizes)
        self._sampler = Sampler(
            length,
            kind="cyclic" if config.data.shuffle else "single",
            seed=config.seed,
            drop_last=config.data.drop_last,
            shard_sizes=shard_sizes,
        )
        self.epoch_rule = "drop_last" if config.data.drop_last else "keep_last"
        self.files = files or [DataFile("the dataset", f"{length:,} rows", digest_of(length))]

    def epoch_length(self) -> int:
        return self._sampler.length

    def samples(self, requests: Sequence[int]) -> tuple[Samples, Order]:
        earlier = {file.digest for mixture in self._mixtures[:-1] for file in mixture.files}
        if any(file.digest in earlier for file in self.files):
            return self._source, UnseenFirst(self._sampler, self._mixtures)
        return self._source, self._sampler

    def settle(self, progress: Progress, earlier: Checkpoint | None, total_samples: int) -> None:
        source, sampler = self._source, self._sampler
        lengths = source.lengths if isinstance(source, Mixture | Concatenation) else [len(source)]
        if self._is_sharded or len(lengths) != len(self.files):  # No row can be traced to its file.
            progress.mixtures = []
            return
        probabilities = source.probabilities if isinstance(source, Mixture) else None
        present = MixtureRecord(
            list(self.files), lengths, probabilities, sampler.seed, sampler.kind == "cyclic"
        )
        mixtures = recorded_mixtures(earlier, present) if earlier else []
        if earlier and mixtures and progress.data_position < earlier.progress.data_position:  # A restart.
            mixtures = [
                *mixtures[:-1],
                replace(mixtures[-1], position=earlier.progress.data_position),
                present,
            ]
        progress.mixtures = self._mixtures = [*mixtures[:-1], present]

    def order_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        fields = ["data.shuffle", *["seed"] * settings["data.shuffle"], *self._shaped_by]
        return {field: settings[field] for field in fields}


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
