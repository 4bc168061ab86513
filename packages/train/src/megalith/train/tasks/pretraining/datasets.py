"""Checks that the run's tokenizer made its datasets, and describes them for checkpoints and messages."""

import functools
import itertools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from megalith.indexed_data import IndexedDataset, TokenizerRecord
from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.data_files import DataFile, bound_of, bounded_checksum
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Portion

logger = logging.getLogger("megalith.train")

_CHECKED_TOKENS = 1 << 20  # So much text has ids from most of the vocabulary that made it.
_CHECKED_BYTES = 1 << 30  # The training datasets share these, which take about a second to read.


def check_tokenizer(
    dataset: IndexedDataset,
    tokenizer: Tokenizer,
    model: ModelConfig,
    is_trusted: bool,
    samples: Sequence[list[int]],
    reads_ids: bool,
) -> None:
    """Raises if another tokenizer made the dataset, as its record shows or, unless `is_trusted`, as its ids suggest.

    `samples` are sequences of the dataset, which are given if its record does not say how the text was split.
    Without `reads_ids`, a dataset that has no record passes.
    """
    record = dataset.tokenizer_record
    if record:
        check_record(dataset, tokenizer)
        if samples and not is_trusted and not tokenizer.could_give(samples):
            raise TrainError(
                f"{shown(dataset.prefix)} has ids that the run's tokenizer does not give for their text. It was "
                f"made with {record.description}, whose files may have been read by other rules then. Preprocess the "
                "text again, or add `data.trust_tokenizer`=true to train on these ids."
            )
        if not model.has_encoder and record.append_eod is False:
            logger.warning(
                f"{shown(dataset.prefix)} was made without --append-eod, so nothing separates its documents."
            )
    elif dataset.num_tokens >= _CHECKED_TOKENS and reads_ids and not is_trusted:
        largest = int(dataset.read(0, _CHECKED_TOKENS).max())
        if largest < 0.7 * tokenizer.vocab_size:
            raise TrainError(
                f"the first million ids of {shown(dataset.prefix)} reach only {largest:,}, and the tokenizer has "
                f"{tokenizer.vocab_size:,} tokens, so another probably made it. Name that as `tokenizer.source`, "
                "or add `data.trust_tokenizer`=true if `megalith data inspect --tokenizer` shows sound text."
            )


def check_record(dataset: IndexedDataset, tokenizer: Tokenizer) -> None:
    """Raises if the dataset's record names another tokenizer. Added markers of fill-in-the-middle change no id."""
    record, fingerprint = dataset.tokenizer_record, tokenizer.fingerprint
    if record and record.fingerprint != fingerprint and _extends(tokenizer, record):
        fingerprint = record.fingerprint
    dataset.check_tokenizer(fingerprint, tokenizer.behaviour)


@functools.lru_cache(maxsize=1)
def _extends(tokenizer: Tokenizer, record: TokenizerRecord) -> bool:
    return tokenizer.extends(record.fingerprint, record.vocab_size)


def data_files(datasets: Sequence[IndexedDataset], earlier: Iterable[DataFile]) -> list[DataFile]:
    """Returns what a checkpoint records of the datasets.

    One that is among the `earlier` files gets a checksum of the same extent as then, so that the two can be compared.
    One in object storage gets none.
    """
    bounds = {file.digest: bound_of(file.checksum) for file in earlier if file.checksum}
    files = []
    for dataset in datasets:
        digest = dataset.digest
        bound = bounds.get(digest, _CHECKED_BYTES // len(datasets))
        checksum = bounded_checksum(f"{dataset.prefix}.bin", bound) if dataset.folder else None
        files.append(DataFile(shown(dataset.prefix), size_of(dataset), digest, checksum))
    return files


def size_of(dataset: IndexedDataset) -> str:
    """Returns a dataset's size as a checkpoint records it."""
    return f"{dataset.num_tokens:,} tokens"


def shown(prefix: Path | str) -> str:
    """Returns a dataset's prefix for a message: relative to the current folder, if it lies there."""
    path, here = Path(prefix), Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else prefix)


def merged_by_name(portions: Iterable[Portion]) -> list[Portion]:
    """Adds up neighbouring rows with the same name, which are the shards of one corpus."""
    merged = []
    for name, shards in itertools.groupby(portions, lambda portion: portion.name):
        columns = list(zip(*shards, strict=True))[1:]
        sums: list[Any] = [None if None in column else sum(column) for column in columns]
        merged.append(Portion(name, *sums))
    return merged
