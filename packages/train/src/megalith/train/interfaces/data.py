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
"""How epochs end. With stream, batches run on into the next. The others drop or keep an epoch's last, short batch."""


class Samples(Protocol):
    """Gives numbered samples as batches, as the sample classes of `megalith.indexed_data` do."""

    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray) -> Any:
        """Returns the batch of these samples, in the form that the model spec's `prepare` takes.

        It runs in the background, and its result must depend on the indices alone.
        """


class Order(Protocol):
    """Says which samples stand at each position of the training data, as `megalith.indexed_data.Sampler` does."""

    def take(self, position: int, size: int) -> tuple[np.ndarray, int]:
        """Returns the indices of the batch at a position, and the position that follows it."""


class Portion(NamedTuple):
    """Describes what one corpus gives to one split. It is a row of the table that `check` prints."""

    name: str
    samples: int
    """The samples in one pass over it."""
    share: float
    """Its share of the samples that are drawn from the split."""
    documents: int | None = None
    tokens: int | None = None
    drawn: int | None = None
    """How many samples the run takes from it, where that does not follow from the share."""


class TrainingData(ABC):
    """Gives a task's training samples and their order. Most tasks can use the subclass `Rows`."""

    epoch_rule: EpochRule
    """With stream, batches run on across epochs. drop_last and keep_last say what becomes of an epoch's last batch."""
    files: Sequence[DataFile]
    """The training files. A resume is refused if they have changed, unless the data `goes_on_from` its checkpoint."""
    tokens_per_sample: int | None = None
    """The tokens that each sample of a stream counts as. Only with it can `duration.tokens` set a run's length."""

    @abstractmethod
    def epoch_length(self) -> int:
        """Returns the number of samples in one pass over the data."""

    @abstractmethod
    def samples(self, requests: Sequence[int]) -> tuple[Samples, Order]:
        """Returns the samples and their order.

        For a stream, `requests` are the sample counts of the run's segments. Each extension of the run adds one.
        """

    @abstractmethod
    def order_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those of the dotted fields in `settings` that decide which sample a position stands for.

        A resume is refused if the result changes, so a value may be reduced to the part of it that matters.
        """

    def goes_on_from(self, earlier: Checkpoint) -> bool:
        """Returns whether each file keeps a position of its own, so that a resume may add, remove or reweigh files."""
        return False

    def settle(self, progress: Progress, earlier: Checkpoint | None, total_samples: int) -> None:  # noqa: B027
        """Learns where the run starts and ends, and may add to `progress`.

        It is called before `samples` and `portions`.
        """

    def portions(self) -> list[Portion]:
        """Returns what each corpus gives to training, for `check`."""
        return [Portion(", ".join(file.name for file in self.files), self.epoch_length(), 1.0)]

    def phases(self) -> list[tuple[range, list[Portion]]]:
        """Returns, for `check`, each phase's samples and what each corpus gives to it, if the blend changes."""
        return []

    def check(self) -> None:  # noqa: B027
        """Raises any error that `samples` would, without the cost of building the samples."""

    def trained_tokens(self, earlier: Checkpoint | None) -> dict[str, int]:
        """Returns, by each dataset's digest, how many of its tokens this run or the `earlier` one trains on.

        It raises if validation or the test would score any of those tokens.
        """
        return {}


class Rows(TrainingData):
    """Visits a fixed number of samples epoch by epoch, as `data.shuffle` and `data.drop_last` say.

    Without `files`, a resume notices only a change in the number of samples. With `shard_sizes`, only so many samples
    are used, and they are shuffled one shard at a time. `shaped_by` lists further fields that decide what a row is.

    After `data.restart`, a file's unseen rows come first. That needs `source` to be that one file, or a `Mixture` or a
    `Concatenation` with a part for each of `files`.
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
        """Returns the number of rows."""
        return self._sampler.length

    def samples(self, requests: Sequence[int]) -> tuple[Samples, Order]:
        """Returns the rows and their order, which after a restart starts with the rows that the run has not seen."""
        earlier = {file.digest for mixture in self._mixtures[:-1] for file in mixture.files}
        if any(file.digest in earlier for file in self.files):
            return self._source, UnseenFirst(self._sampler, self._mixtures)
        return self._source, self._sampler

    def settle(self, progress: Progress, earlier: Checkpoint | None, total_samples: int) -> None:
        """Records in `progress` how the files are mixed, after the mixtures from before any restart of the data."""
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
        """Returns `data.shuffle`, the seed if the rows are shuffled, and the fields in `shaped_by`."""
        fields = ["data.shuffle", *["seed"] * settings["data.shuffle"], *self._shaped_by]
        return {field: settings[field] for field in fields}


def digest_of(*parts: object) -> str:
    """Returns a digest of the `repr` of some values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
