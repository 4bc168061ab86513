"""Pretraining BERT on shards that are already tokenised and masked."""

import itertools

from megalith.indexed_data import Hdf5Samples, shard_records
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Rows, TrainingData
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.hdf5.settings import Hdf5Data
from megalith.train.tasks.shared import text

_CHECKED_TOKENS = 1 << 24  # So many take about a second to read.


class Hdf5Task(Task):
    """Pretrains BERT on NVIDIA's HDF5 shards."""

    def open(self) -> None:
        """Opens the shards, and checks them against the tokenizer and the model."""
        config, data = self.config, self.config.data
        assert isinstance(data, Hdf5Data)
        self._data = data
        # The shards need no tokenizer. The run's, if it has one, sizes the vocabulary and goes into the export.
        self.tokenizer = text.find_tokenizer(config, self.resumed, shard_records(data.path))
        self._model = model = (
            text.with_vocabulary(config, self.tokenizer) if self.tokenizer else text.named_model(config)
        )
        if model.vocab_size is None:
            raise TrainError(
                "HDF5 shards do not record their vocabulary: set `model.vocab_size`, or a tokenizer."
            )
        self._samples = Hdf5Samples(
            data.path,
            vocab_size=model.vocab_size,
            max_predictions=data.max_predictions,
            token_types=dict(model)["token_types"] or 2,
        )
        self._record = max(
            filter(None, self._samples.tokenizer_records), key=lambda one: bool(one.behaviour), default=None
        )
        if expected := self.tokenizer or self._record:
            self._samples.check_tokenizer(expected.fingerprint, expected.behaviour)
        self.sample_length = self._samples.seq_length
        if self.sample_length > (model.position_limit or self.sample_length):
            raise TrainError(
                f"{data.path} has rows of {self.sample_length} tokens, but `model.max_positions` is "
                f"{model.max_positions}; raise it."
            )

    def model(self) -> ModelSpec:
        """Returns the BERT to train."""
        return TransformerSpec(self._model)

    def training_data(self) -> TrainingData:
        """Returns the rows of the shards, up to `data.max_rows`."""
        samples, most = self._samples, self._data.max_rows or len(self._samples)
        ends = [min(end, most) for end in itertools.accumulate(samples.shard_sizes, initial=0)]
        return Rows(
            samples,
            self.config,
            [
                DataFile(
                    self._data.path,
                    f"{len(samples):,} rows",
                    samples.digest(),
                    samples.digest(_CHECKED_TOKENS),
                )
            ],
            shard_sizes=[stop - start for start, stop in itertools.pairwise(ends) if stop > start],
            shaped_by=["data.max_rows"],
        )

    def identity(self) -> dict[str, str | None]:
        """Returns the tokenizer's digests, and whether the sentence labels mean sentence order or the next sentence."""
        if self._record:  # Only `to-hdf5` writes one.
            return {
                "tokenizer": self._record.fingerprint,
                "tokenizer_behaviour": self._record.behaviour,
                "sentence_task": "order",
            }
        return super().identity() | {"sentence_task": "next"}

    def tokenizer_evidence(self) -> str:
        """Says how far the shards are known to suit the tokenizer."""
        return text.evidence(self._samples.tokenizer_records)
