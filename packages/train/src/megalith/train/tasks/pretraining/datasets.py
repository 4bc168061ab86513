"""Opens indexed datasets, checks that the run's tokenizer made them, and describes them for checkpoints."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from megalith.indexed_data import IndexedDataset
from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.data_files import DataFile, bound_of, bounded_checksum
from megalith.train.errors import Problems, TrainError
from megalith.train.tasks.pretraining.settings import IndexedData

logger = logging.getLogger("megalith.train")

_CHECKED_TOKENS = 1 << 20  # So much text has ids from most of the vocabulary that made it.
_CHECKED_BYTES = 1 << 30  # The training datasets share these, which take about a second to read.


def open_datasets(
    data: IndexedData, prefixes: Sequence[str], weights: Sequence[float] | None, problems: Problems
) -> list[IndexedDataset]:
    """Opens the datasets whose weight is not 0. One that cannot be opened is noted in `problems`."""
    datasets = []
    for prefix in itertools.compress(prefixes, weights or itertools.repeat(1)):
        with problems.noting():
            datasets.append(IndexedDataset(prefix, impl=data.format, mmap=data.mmap, warmup=data.warmup))
    return datasets


def blend_weights(datasets: Sequence[IndexedDataset], weights: Sequence[float] | None) -> list[float]:
    """Returns the weight of each opened dataset: the given one, or else its number of tokens."""
    if weights:
        return [weight for weight in weights if weight]
    return [float(dataset.num_tokens) for dataset in datasets] if len(datasets) > 1 else [1.0]


def check_tokenizer(
    dataset: IndexedDataset,
    tokenizer: Tokenizer,
    model: ModelConfig,
    is_trusted: bool,
    samples: Sequence[list[int]],
) -> None:
    """Raises if another tokenizer made the dataset, as its record shows or, unless `is_trusted`, as its ids suggest.

    `samples` are sequences of the dataset, which are given if its record does not say how the text was split.
    """
    record = dataset.tokenizer_record
    if record:
        dataset.check_tokenizer(tokenizer.fingerprint, tokenizer.behaviour)
        if samples and not is_trusted and not tokenizer.could_give(samples):
            raise TrainError(
                f"{shown(dataset)} has ids that the run's tokenizer does not give for their text. It was made with "
                f"{record.description}, whose files may have been read by other rules then. Preprocess the text "
                "again, or add `data.trust_tokenizer`=true to train on these ids."
            )
        if not model.has_encoder and record.append_eod is False:
            logger.warning(
                f"{shown(dataset)} was made without --append-eod, so nothing separates its documents."
            )
    elif dataset.num_tokens >= _CHECKED_TOKENS and not is_trusted:
        largest = int(dataset.read(0, _CHECKED_TOKENS).max())
        if largest < 0.7 * tokenizer.vocab_size:
            raise TrainError(
                f"the first million ids of {shown(dataset)} reach only {largest:,}, and the tokenizer has "
                f"{tokenizer.vocab_size:,} tokens, so another probably made it. Name that as `tokenizer.source`, "
                "or add `data.trust_tokenizer`=true if `megalith data inspect --tokenizer` shows sound text."
            )


def data_files(datasets: Sequence[IndexedDataset], earlier: Iterable[DataFile]) -> list[DataFile]:
    """Returns what a checkpoint records of the datasets.

    One that is among the `earlier` files gets a checksum of the same extent as then, so that the two can be compared.
    """
    bounds = {file.digest: bound_of(file.checksum) for file in earlier if file.checksum}
    files = []
    for dataset in datasets:
        digest = dataset.digest
        checksum = bounded_checksum(
            f"{dataset.prefix}.bin", bounds.get(digest, _CHECKED_BYTES // len(datasets))
        )
        files.append(DataFile(shown(dataset), size_of(dataset), digest, checksum))
    return files


def size_of(dataset: IndexedDataset) -> str:
    """Returns a dataset's size as a checkpoint records it."""
    return f"{dataset.num_tokens:,} tokens"


def shown(dataset: IndexedDataset) -> str:
    """Returns a dataset's prefix for a message: relative to the current folder, if it lies there."""
    prefix, here = dataset.prefix, Path.cwd()
    return str(prefix.relative_to(here) if prefix.is_relative_to(here) else prefix)
