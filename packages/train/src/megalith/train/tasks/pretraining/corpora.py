"""The datasets of a pretraining run, and how they are split into training, validation and test parts."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np

from megalith import indexed_data
from megalith.indexed_data import Documents, IndexedDataset, ObjectCache
from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.config.run import RunConfig
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.data import Portion
from megalith.train.interfaces.evaluation import Part
from megalith.train.migrations.tokenizers import sample_unverified_datasets
from megalith.train.tasks.pretraining.datasets import check_tokenizer, shown, size_of
from megalith.train.tasks.pretraining.fim import with_markers
from megalith.train.tasks.pretraining.listing import Listing
from megalith.train.tasks.pretraining.mock import mock_dataset
from megalith.train.tasks.pretraining.settings import IndexedData
from megalith.train.tasks.shared import text

_PARTS = ("training", "validation", "test")
_MOST_EXAMINED = 64


class Chosen(NamedTuple):
    """The documents that one dataset gives to a part."""

    number: int
    """The dataset's place in the part's list."""
    dataset: IndexedDataset
    """The dataset as the model reads it or, if some documents are left out, a view of the others."""
    documents: range
    left_out: int = 0


class Corpora:
    """Opens a run's datasets, with its tokenizer and the model that fits it.

    `listings`, `datasets` and `weights` have an entry for each of "training", "validation" and "test". A part without
    datasets of its own has the training's, of which `data.split` gives it a range. A listing has the datasets as they
    are on disk. `datasets` has them as the model reads them: for GPT, with each document as one sequence.
    """

    def __init__(self, config: RunConfig, data: IndexedData, resumed: Checkpoint | None) -> None:
        self.config, self.data, self.resumed = config, data, resumed
        self._cache = ObjectCache(data.object_cache, int(data.object_cache_gb * 1e9))
        own, self.tokenizer, self.model = self._open_and_check()
        if data.mock:
            for part in _PARTS:
                if part == "training" or self._has_share(part):
                    prefix = mock_dataset(part, self.tokenizer, data.cache_dir)
                    own[part] = Listing([prefix], [None], data, self._cache, problems := Problems())
                    problems.raise_any()

        self.separate_parts = {part for part in get_args(Part) if own[part].datasets}
        """The parts that have datasets of their own."""
        if not data.mock and (both := next(filter(self._has_share, sorted(self.separate_parts)), None)):
            raise TrainError(f"the {both} has datasets of its own, so give it a weight of 0 in `data.split`.")
        self.split = "1,0,0" if data.mock else data.split
        self.joins_sentences = not self.model.has_encoder
        """Whether each document is read as one sequence, as GPT reads it."""

        as_read = {part: [*map(self._as_model_reads, own[part].datasets)] for part in _PARTS}
        source = {part: part if own[part].datasets else "training" for part in _PARTS}
        self.listings = {part: own[source[part]] for part in _PARTS}
        self.datasets = {part: as_read[source[part]] for part in _PARTS}
        self.weights = {
            part: self.listings[part].weights(data.usual_weights(source[part])) for part in _PARTS
        }

    def is_scored(self, part: Part) -> bool:
        """Returns whether validation or the test is turned on and has data."""
        has_data = part in self.separate_parts or self._has_share(part)
        return has_data and 0 not in self.config.validation.limits(part)

    def documents(self, part: str) -> list[Documents]:
        """Returns each dataset's documents that belong to a part. Raises if there are none.

        The shards of a folder or a pattern may lack validation or test documents, as long as some dataset has them.
        """
        found, listing = [], self.listings[part]
        for dataset in self.datasets[part]:
            count = self._document_count(dataset)
            ranges = (
                [range(count)] * 3
                if part in self.separate_parts
                else indexed_data.split_ranges(self.split, count)
            )
            found.append(Documents(dataset, ranges[_PARTS.index(part)], self.joins_sentences))
        may_lack = part != "training" and any(documents.numbers for documents in found)
        for number, (dataset, numbers, _) in enumerate(found):
            if not (numbers or (may_lack and listing.is_shard(number))):
                raise TrainError(
                    f"`data.split` ({self.data.split}) leaves the {part} part of {dataset.prefix} empty, as it has "
                    f"only {self._document_count(dataset):,} documents; give that part a larger weight"
                    f"{'' if part == 'training' else ' (or 0)'}."
                )
        return found

    def count_tokens(self, dataset: IndexedDataset, documents: range) -> int:
        """Returns the number of tokens in some documents of a dataset."""
        if not self.joins_sentences:
            documents = range(*dataset.document_index[[documents.start, documents.stop]])
        return dataset.count_tokens(documents)

    def tokens_before(self, dataset: IndexedDataset, part: str, split: str) -> int:
        """Returns how many of a dataset's tokens come before a part, under this value of `data.split`."""
        first = indexed_data.split_ranges(split, self._document_count(dataset))[_PARTS.index(part)].start
        return self.count_tokens(dataset, range(first))

    def portions(
        self, part: str, chosen: Sequence[Chosen], samples: Sequence[int], weights: Sequence[float]
    ) -> list[Portion]:
        """Returns a row of `check`'s table for each dataset of a part, given its samples and its weight."""
        portions, total = [], sum(weights)
        for (_, dataset, own, _), length, weight in zip(chosen, samples, weights, strict=True):
            documents = len(own)
            if self.joins_sentences:
                documents = int(np.diff(dataset.document_index.searchsorted([own.start, own.stop]))[0])
            portions.append(Portion("", length, weight / total, documents, self.count_tokens(dataset, own)))
        paths = self.listings[part].corpus_paths()
        return [
            portion._replace(name=shown(paths[one.number]))
            for one, portion in zip(chosen, portions, strict=True)
        ]

    def _open_and_check(self) -> tuple[dict[str, Listing], Tokenizer, ModelConfig]:
        """Returns the datasets that each part names, the tokenizer and the model. Raises every mistake at once."""
        config, data, problems = self.config, self.data, Problems()
        own = {
            part: Listing(data.corpora(part)[0], data.blends(part), data, self._cache, problems)
            for part in _PARTS
        }
        with problems.noting():
            if not (data.prefixes or data.mock):
                raise TrainError("`data.prefixes` is not set; name the datasets.")
        with problems.noting():
            indexed_data.split_ranges(data.split, 0)
        with problems.noting():
            text.check_length(text.named_model(config), data.seq_length, "data.seq_length")
        with problems.noting():
            stored = self._open_tokenizer({part: listing.datasets for part, listing in own.items()}, problems)
            tokenizer = with_markers(stored, data.fim) if data.fim else stored
            model = text.with_vocabulary(config, tokenizer, may_grow=tokenizer is not stored)
        problems.raise_any()
        return own, tokenizer, model

    def _open_tokenizer(self, own: dict[str, list[IndexedDataset]], problems: Problems) -> Tokenizer:
        """Opens the run's tokenizer, and notes each dataset that another one seems to have made."""
        config, resumed, datasets = self.config, self.resumed, [*itertools.chain(*own.values())]
        # Reading some text of each of thousands of shards would take minutes.
        examined = datasets[:: -(-len(datasets) // _MOST_EXAMINED) or 1]
        samples = sample_unverified_datasets(examined)
        records = [dataset.tokenizer_record for dataset in datasets]
        tokenizer = text.open_tokenizer(config, resumed, records, itertools.chain(*samples.values()))
        trained_sizes = {file.size for file in resumed.data} if resumed else set()
        training = set(own["training"])
        for dataset in datasets:
            # What a resumed run has already accepted is not doubted again.
            is_known = resumed is not None and (dataset not in training or size_of(dataset) in trained_sizes)
            is_trusted = self.data.trust_tokenizer or is_known
            with problems.noting():
                own_samples, reads_ids = samples.get(dataset, ()), dataset in examined
                check_tokenizer(
                    dataset, tokenizer, text.named_model(config), is_trusted, own_samples, reads_ids
                )
        return tokenizer

    def _as_model_reads(self, dataset: IndexedDataset) -> IndexedDataset:
        """Returns the dataset itself or, for a GPT, a view in which each document is one sequence."""
        return indexed_data.whole_documents(dataset, self.data.cache_dir) if self.joins_sentences else dataset

    def _document_count(self, dataset: IndexedDataset) -> int:
        """Returns how many documents a split divides. As in Megatron, GPT takes each sequence for a document."""
        return len(dataset) if self.joins_sentences else dataset.num_documents

    def _has_share(self, part: str) -> bool:
        """Returns whether `data.split` gives the part a weight above 0."""
        weights = [*re.split("[,/]", self.data.split), "0", "0"]
        return float(weights[_PARTS.index(part)]) > 0
