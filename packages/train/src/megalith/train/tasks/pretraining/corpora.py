"""Opens the indexed datasets of one part of a run, and compares them with its tokenizer."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from megalith.indexed_data import IndexedDataset
from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.data_files import DataFile, bound_of, bounded_checksum
from megalith.train.errors import Problems, TrainError
from megalith.train.tasks.pretraining.settings import IndexedData

logger = logging.getLogger("megalith.train")

_TELLING_TOKENS = 1 << 20  # So much text reaches far into the vocabulary that made it.
_SAMPLED_SEQUENCES, _SAMPLED_TOKENS = 1 << 12, 1 << 18  # So many tokens take under a second to encode again.
_CHECKED_BYTES = 1 << 30  # Of all training datasets together, which takes about a second.


def open_datasets(
    data: IndexedData, prefixes: Sequence[str], weights: Sequence[float] | None, problems: Problems
) -> list[IndexedDataset]:
    """Those whose weight is not 0."""
    datasets = []
    for prefix in itertools.compress(prefixes, weights or itertools.repeat(1)):
        with problems.noting():
            datasets.append(IndexedDataset(prefix, impl=data.format, mmap=data.mmap, warmup=data.warmup))
    return datasets


def shares(datasets: Sequence[IndexedDataset], weights: Sequence[float] | None) -> list[float]:
    if weights:
        return [weight for weight in weights if weight]
    return [float(dataset.num_tokens) for dataset in datasets] if len(datasets) > 1 else [1.0]


def unverified_samples(datasets: Sequence[IndexedDataset]) -> dict[IndexedDataset, list[list[int]]]:
    """Returns some whole sequences of each dataset whose record, like an earlier release's, has no behaviour."""
    unverified = [one for one in datasets if one.tokenizer_record and not one.tokenizer_record.behaviour]
    samples = {}
    for dataset in unverified:
        chosen = np.random.default_rng(0).choice(
            len(dataset), min(len(dataset), _SAMPLED_SEQUENCES), replace=False
        )
        chosen = chosen[dataset.lengths[chosen] <= _SAMPLED_TOKENS]
        count = np.cumsum(dataset.lengths[chosen]).searchsorted(_SAMPLED_TOKENS // len(unverified)) + 1
        samples[dataset] = [dataset[sequence].tolist() for sequence in chosen[:count]]
    return samples


def compare(
    dataset: IndexedDataset,
    tokenizer: Tokenizer,
    model: ModelConfig,
    is_trusted: bool,
    samples: Sequence[list[int]],
) -> None:
    """`samples` are the dataset's, if `unverified_samples` has any."""
    record = dataset.tokenizer_record
    if record:
        dataset.check_tokenizer(tokenizer.fingerprint, tokenizer.behaviour)
        if samples and not is_trusted and not tokenizer.could_give(samples):
            raise TrainError(
                f"{shown(dataset)} has ids that the run's tokenizer does not give for their text. It was made with "
                f"{record.description}, which an earlier release may have read by other rules. Preprocess the text "
                "again, or add `data.trust_tokenizer`=true to train on these ids."
            )
        if not model.has_encoder and record.append_eod is False:
            logger.warning(f"{shown(dataset)} was made without --append-eod, so nothing parts its documents.")
    elif dataset.num_tokens >= _TELLING_TOKENS and not is_trusted:
        largest = int(dataset.read(0, _TELLING_TOKENS).max())
        if largest < 0.7 * tokenizer.vocab_size:
            raise TrainError(
                f"the first million ids of {shown(dataset)} reach only {largest:,}, and the tokenizer has "
                f"{tokenizer.vocab_size:,} tokens, so another probably made it. Name that as `tokenizer.source`, "
                "or add `data.trust_tokenizer`=true if `megalith data inspect --tokenizer` shows sound text."
            )


def data_files(datasets: Sequence[IndexedDataset], earlier: Iterable[DataFile]) -> list[DataFile]:
    """What a checkpoint records of them. A dataset among the `earlier` ones is read as it was then."""
    bounds = {file.digest: bound_of(file.checksum) for file in earlier if file.checksum}
    files = []
    for dataset in datasets:
        digest = dataset.digest
        checksum = bounded_checksum(
            f"{dataset.prefix}.bin", bounds.get(digest, _CHECKED_BYTES // len(datasets))
        )
        files.append(DataFile(shown(dataset), f"{dataset.num_tokens:,} tokens", digest, checksum))
    return files


def shown(dataset: IndexedDataset) -> str:
    prefix, here = dataset.prefix, Path.cwd()
    return str(prefix.relative_to(here) if prefix.is_relative_to(here) else prefix)
