"""The datasets of a pretraining run, and how they are split into training, validation and test parts."""

import itertools
import re
from collections.abc import Sequence
from typing import get_args

import numpy as np

from megalith import indexed_data
from megalith.indexed_data import IndexedDataset
from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.config.run import RunConfig
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.data import Portion
from megalith.train.interfaces.evaluation import Part
from megalith.train.migrations.tokenizers import sample_unverified_datasets
from megalith.train.tasks.pretraining.datasets import (
    blend_weights,
    check_tokenizer,
    open_datasets,
    shown,
    size_of,
)
from megalith.train.tasks.pretraining.mock import mock_dataset
from megalith.train.tasks.pretraining.settings import IndexedData
from megalith.train.tasks.shared import text

_PARTS = ("training", "validation", "test")


class Corpora:
    """Opens a run's datasets, with its tokenizer and the model that fits it.

    `stored`, `datasets` and `weights` have a list for each of "training", "validation" and "test". A part without
    datasets of its own has the training's, of which `data.split` gives it a range. `stored` has the datasets as they
    are on disk. `datasets` has them as the model reads them: for GPT, with each document as one sequence.
    """

    def __init__(self, config: RunConfig, data: IndexedData, resumed: Checkpoint | None) -> None:
        self.config, self.data, self.resumed = config, data, resumed
        own, self.tokenizer, self.model = self._open_and_check()
        if data.mock:
            for part in _PARTS:
                if part == "training" or self._has_share(part):
                    own[part] = [IndexedDataset(mock_dataset(part, self.tokenizer, data.cache_dir))]

        self.separate_parts = {part for part in get_args(Part) if own[part]}
        """The parts that have datasets of their own."""
        if not data.mock and (both := next(filter(self._has_share, sorted(self.separate_parts)), None)):
            raise TrainError(f"the {both} has datasets of its own, so give it a weight of 0 in `data.split`.")
        self.split = "1,0,0" if data.mock else data.split
        self.joins_sentences = not self.model.has_encoder
        """Whether each document is read as one sequence, as GPT reads it."""

        as_read = {part: [self._as_model_reads(dataset) for dataset in own[part]] for part in _PARTS}
        source = {part: part if own[part] else "training" for part in _PARTS}
        self.stored = {part: own[source[part]] for part in _PARTS}
        self.datasets = {part: as_read[source[part]] for part in _PARTS}
        self.weights = {
            part: blend_weights(self.datasets[part], data.corpora(source[part])[1]) for part in _PARTS
        }

    def is_scored(self, part: Part) -> bool:
        """Returns whether validation or the test is turned on and has data."""
        has_data = part in self.separate_parts or self._has_share(part)
        return has_data and 0 not in self.config.validation.limits(part)

    def range_of(self, dataset: IndexedDataset, part: str) -> range:
        """Returns the documents of a dataset that belong to a part. Raises if there are none."""
        count = self._document_count(dataset)
        if part in self.separate_parts:
            documents = range(count)
        else:
            documents = indexed_data.split_ranges(self.split, count)[_PARTS.index(part)]
        if not documents:
            raise TrainError(
                f"`data.split` ({self.data.split}) leaves the {part} part of {dataset.prefix} empty, as it has "
                f"only {count:,} documents; give that part a larger weight{'' if part == 'training' else ' (or 0)'}."
            )
        return documents

    def tokens_before(self, dataset: IndexedDataset, part: str, split: str) -> int:
        """Returns how many of a dataset's tokens come before a part, under this value of `data.split`."""
        first = indexed_data.split_ranges(split, self._document_count(dataset))[_PARTS.index(part)].start
        sequences = first if self.joins_sentences else dataset.document_index[first]
        return len(dataset.token_range(range(sequences)))

    def portions(self, part: str, samples: Sequence[int], weights: Sequence[float]) -> list[Portion]:
        """Returns a row of `check`'s table for each dataset of a part, given its samples and its weight."""
        portions = []
        for dataset, length, weight in zip(self.datasets[part], samples, weights, strict=True):
            own, bounds = self.range_of(dataset, part), dataset.document_index
            if self.joins_sentences:
                sequences, documents = own, int(np.diff(bounds.searchsorted([own.start, own.stop]))[0])
            else:
                sequences, documents = range(bounds[own.start], bounds[own.stop]), len(own)
            tokens = len(dataset.token_range(sequences))
            portions.append(Portion(shown(dataset), length, weight / sum(weights), documents, tokens))
        return portions

    def _open_and_check(self) -> tuple[dict[str, list[IndexedDataset]], Tokenizer, ModelConfig]:
        """Returns the datasets that each part names, the tokenizer and the model. Raises every mistake at once."""
        config, data, problems = self.config, self.data, Problems()
        own = {part: open_datasets(data, *data.corpora(part), problems) for part in _PARTS}
        with problems.noting():
            if not (data.prefixes or data.mock):
                raise TrainError("`data.prefixes` is not set; name the datasets.")
        with problems.noting():
            indexed_data.split_ranges(data.split, 0)
        with problems.noting():
            text.check_length(text.named_model(config), data.seq_length, "data.seq_length")
        with problems.noting():
            tokenizer = self._open_tokenizer(own, problems)
            model = text.with_vocabulary(config, tokenizer)
        problems.raise_any()
        return own, tokenizer, model

    def _open_tokenizer(self, own: dict[str, list[IndexedDataset]], problems: Problems) -> Tokenizer:
        """Opens the run's tokenizer, and notes each dataset that another one seems to have made."""
        config, resumed, datasets = self.config, self.resumed, [*itertools.chain(*own.values())]
        samples = sample_unverified_datasets(datasets)
        records = [dataset.tokenizer_record for dataset in datasets]
        tokenizer = text.open_tokenizer(config, resumed, records, itertools.chain(*samples.values()))
        trained_sizes = {file.size for file in resumed.data} if resumed else set()
        for dataset in datasets:
            # What a resumed run has already accepted is not doubted again.
            is_known = resumed is not None and (
                dataset not in own["training"] or size_of(dataset) in trained_sizes
            )
            is_trusted = self.data.trust_tokenizer or is_known
            with problems.noting():
                check_tokenizer(
                    dataset, tokenizer, text.named_model(config), is_trusted, samples.get(dataset, ())
                )
        return tokenizer

    def _as_model_reads(self, dataset: IndexedDataset) -> IndexedDataset:
        return indexed_data.whole_documents(dataset, self.data.cache_dir) if self.joins_sentences else dataset

    def _document_count(self, dataset: IndexedDataset) -> int:
        """Returns how many documents a split divides. As in Megatron, GPT takes each sequence for a document."""
        return len(dataset) if self.joins_sentences else dataset.num_documents

    def _has_share(self, part: str) -> bool:
        """Returns whether `data.split` gives the part a weight above 0."""
        weights = [*re.split("[,/]", self.data.split), "0", "0"]
        return float(weights[_PARTS.index(part)]) > 0
