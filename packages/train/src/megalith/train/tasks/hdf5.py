"""Pretraining BERT on shards that are already tokenised and masked."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from megalith.indexed_data import Hdf5Samples, Sampler, SampleSource
from megalith.models import BertConfig
from megalith.train.config.data import Hdf5Data
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.storage.checkpoints import Checkpoint, DataFile
from megalith.train.tasks import base


class Hdf5Task(base.Task):
    def __init__(self, config: RunConfig, data: Hdf5Data, resumed: Checkpoint | None) -> None:
        self._data, self._seed = data, config.seed
        # The shards need no tokenizer. The run's, if it has one, sizes the vocabulary and goes into the export.
        self.tokenizer = base.find_tokenizer(config, resumed)
        self.model = base.with_vocabulary(config, self.tokenizer) if self.tokenizer else config.model
        assert isinstance(self.model, BertConfig)
        if self.model.vocab_size is None:
            raise TrainError(
                "HDF5 shards do not record their vocabulary: set `model.vocab_size`, or a tokenizer."
            )
        self._samples = Hdf5Samples(
            data.path,
            vocab_size=self.model.vocab_size,
            max_predictions=data.max_predictions,
            token_types=self.model.token_types or 2,
        )
        self._record = next(filter(None, self._samples.tokenizer_records), None)
        if expected := self.tokenizer or self._record:
            self._samples.check_tokenizer(expected.fingerprint)
        self.sample_length = self._samples.seq_length
        self.files = [DataFile(data.path, f"{len(self._samples):,} rows", self._samples.digest())]
        self.sentence_task = "order" if self._record else "next"  # Only `to-hdf5` writes records.
        if self._samples.seq_length > (self.model.position_limit or self._samples.seq_length):
            raise TrainError(
                f"{data.path} has rows of {self._samples.seq_length} tokens, but `model.max_positions` is "
                f"{self.model.max_positions}; raise it."
            )

    def identity(self) -> dict[str, str | None]:
        return super().identity() | ({"tokenizer": self._record.fingerprint} if self._record else {})

    def order_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        fields = ["data.shuffle", "data.max_rows", *["seed"] * settings["data.shuffle"]]
        return {field: settings[field] for field in fields}

    def epoch_length(self) -> int:
        return min(len(self._samples), self._data.max_rows or len(self._samples))

    def training_portions(self) -> list[base.Portion]:
        return [base.Portion(self._data.path, self.epoch_length(), 1.0)]

    def tokenizer_evidence(self) -> str:
        return base.evidence(self._samples.tokenizer_records)

    def training_samples(self, requests: Sequence[int]) -> tuple[SampleSource, base.Order]:
        length = self.epoch_length()
        ends = [min(end, length) for end in itertools.accumulate(self._samples.shard_sizes, initial=0)]
        return self._samples, Sampler(
            length,
            kind="cyclic" if self._data.shuffle else "single",
            seed=self._seed,
            drop_last=self._data.drop_last,
            shard_sizes=[stop - start for start, stop in itertools.pairwise(ends) if stop > start],
        )
