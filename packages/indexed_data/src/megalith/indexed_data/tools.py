"""Describes, checks and joins whole datasets."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megalith.indexed_data.duplicates.documents import Documents, count_duplicates
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.hdf5.folder import Hdf5Samples, shard_records
from megalith.indexed_data.indexed.dataset import IndexedDataset
from megalith.indexed_data.indexed.finding import find_datasets
from megalith.indexed_data.indexed.token_ids import check_ids, windows
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord
from megalith.indexed_data.indexed.writer import IndexedDatasetWriter
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.source import NO_LABEL, Batch

logger = logging.getLogger(__name__)

_STATISTICS_TOKENS = 1 << 25
_TOKENS_AT_ONCE = 1 << 20


def _open(path: StrPath, vocab_size: int | None) -> IndexedDataset | Hdf5Samples:
    if _names_shards(path):
        return Hdf5Samples(Path(path).expanduser(), vocab_size=vocab_size)
    return IndexedDataset(path)


def _names_shards(name: StrPath) -> bool:
    """Returns whether a path is an HDF5 shard or a folder of them, and not the prefix of an indexed dataset."""
    import h5py

    path = Path(name).expanduser()
    is_folder_of_shards = path.is_dir() and not any(path.glob("*.idx"))
    is_shard = path.suffix in (".h5", ".hdf5") or (path.is_file() and h5py.is_hdf5(path))
    return (is_folder_of_shards or is_shard) and not Path(f"{path}.idx").exists()


def tokenizer_records(path: StrPath) -> Iterable[TokenizerRecord | None]:
    """Returns the tokenizer record of an indexed dataset, or that of each HDF5 shard."""
    if _names_shards(path):
        return shard_records(Path(path).expanduser())
    return [IndexedDataset(path).tokenizer_record]


def _batches(shards: Hdf5Samples, limit: int | None = None) -> Iterator[Batch]:
    """Yields the shards' rows in batches: all of them, or those of the first `limit` tokens."""
    rows = len(shards) if limit is None else min(len(shards), limit // shards.seq_length)
    step = max(1, _TOKENS_AT_ONCE // shards.seq_length)
    for first in range(0, rows, step):
        yield shards.batch(np.arange(first, min(first + step, rows)))


def _unmasked_text(batch: Batch) -> np.ndarray:
    """Returns the ids that could be predicted: without [CLS], [SEP] and padding, and with masking undone."""
    ids, lengths = np.where(batch["labels"] == NO_LABEL, batch["tokens"], batch["labels"]), batch["lengths"]
    separators = ids[np.arange(len(ids)), lengths - 1]
    places = np.arange(ids.shape[1])
    return ids[(places > 0) & (places < lengths[:, None]) & (ids != separators[:, None])]


def _token_statistics(chunks: Iterable[np.ndarray]) -> dict[str, Any]:
    """Returns the number of tokens and of different ids, the largest id, and the unigram entropy."""
    counter: collections.Counter[int] = collections.Counter()
    for chunk in chunks:
        ids, counts = np.unique(chunk, return_counts=True)
        counter.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
    shares = np.array(list(counter.values())) / max(1, counter.total())
    return {
        "tokens_examined": counter.total(),
        "distinct_ids": len(counter),
        "largest_id": max(counter, default=None),
        "unigram_entropy": float((shares * np.log(1 / shares)).sum()),
    }


def inspect_dataset(path: StrPath, *, samples: int = 0, vocab_size: int | None = None) -> dict[str, Any]:
    """Returns facts about an indexed dataset or HDF5 shards as plain data, with the ids of the first `samples`.

    The token statistics cover all of a small dataset and a bounded part of a large one.
    `unigram_entropy` is in nats: the loss of a model that knows only how common each token is.
    `duplicate_documents` counts all those with the same tokens as an earlier one.
    With `vocab_size`, samples that the vocabulary could not decode are an error.
    """
    data = _open(path, vocab_size)
    shown = np.arange(min(samples, len(data)))
    if isinstance(data, Hdf5Samples):
        batch = data.batch(shown)
        return {
            "format": "hdf5",
            "shards": len(data.paths),
            "rows": len(data),
            "seq_length": data.seq_length,
            **_token_statistics(map(_unmasked_text, _batches(data, _STATISTICS_TOKENS))),
            "samples": [batch["tokens"][row, : batch["lengths"][row]].tolist() for row in shown],
        }
    check_ids(data, data.token_range(range(len(shown))), vocab_size, limit=None)
    stretches = windows(range(data.num_tokens), _STATISTICS_TOKENS)
    record, by_sequence = data.tokenizer_record, data.ends_no_documents
    documents = Documents(data, range(len(data) if by_sequence else data.num_documents), by_sequence)
    duplicates = count_duplicates(documents)
    return {
        "format": data.format,
        "dtype": data.dtype.name,
        "level": "sentence" if len(data) > data.num_documents else "document",
        "tokenizer": record and record.description,
        "tokenizer_fingerprint": record and record.fingerprint,
        "append_eod": record and record.append_eod,
        "documents": data.num_documents,
        "duplicate_documents": duplicates,
        "duplicate_share": duplicates / max(1, len(documents.numbers)),
        "sequences": len(data),
        "tokens": data.num_tokens,
        "mean_sequence_length": data.num_tokens / max(1, len(data)),
        "longest_sequence": int(data.lengths.max(initial=0)),
        **_token_statistics(data.read(start, stop) for start, stop in stretches),
        "samples": [data[sequence].tolist() for sequence in range(len(shown))],
    }


def verify_dataset(
    path: StrPath,
    *,
    vocab_size: int | None = None,
    tokenizer_fingerprint: str | None = None,
    tokenizer_behaviour: str | None = None,
) -> int:
    """Reads all of an indexed dataset or HDF5 shards, and returns the number of tokens.

    Raises DataError at the first fault. Without `vocab_size`, ids need only not be negative.
    `tokenizer_fingerprint` and `tokenizer_behaviour` must be those in the dataset's record, if it has them.
    """
    data = _open(path, vocab_size)
    if tokenizer_fingerprint:
        data.check_tokenizer(tokenizer_fingerprint, tokenizer_behaviour)
    if isinstance(data, Hdf5Samples):
        return sum(int(batch["lengths"].sum()) for batch in _batches(data))
    check_ids(data, range(data.num_tokens), vocab_size, limit=None)
    return data.num_tokens


def merge_datasets(prefixes: Sequence[StrPath], output_prefix: StrPath) -> IndexedDataset:
    """Joins datasets in order into one in the mmap format, with a dtype that holds the ids of all."""
    names = [prefixes] if isinstance(prefixes, str | Path) else prefixes
    datasets = [IndexedDataset(prefix) for name in names for prefix in find_datasets(name)]
    if not datasets:
        raise DataError("There is nothing to merge. Name at least one dataset.")
    output = Path(output_prefix).expanduser()
    if any(
        Path(f"{dataset.prefix}.bin").resolve() == Path(f"{output}.bin").resolve() for dataset in datasets
    ):
        raise DataError(f"{output} is one of the datasets to merge. Choose another --output-prefix.")
    if Path(f"{output}.bin").exists() and not Path(f"{output}.idx").exists():
        raise DataError(
            f"{output}.bin exists, and is no dataset. Move it away, or choose another --output-prefix."
        )
    dtype, record = np.result_type(*(d.dtype for d in datasets)), _common_record(datasets)
    with IndexedDatasetWriter(output_prefix, dtype=dtype, tokenizer_record=record) as writer:
        for dataset in datasets:
            step = max(1, _TOKENS_AT_ONCE * dataset.num_documents // max(1, dataset.num_tokens))
            for first in range(0, dataset.num_documents, step):
                bounds = dataset.document_index[first : first + step + 1]
                tokens = dataset.token_range(range(bounds[0], bounds[-1]))
                lengths = dataset.lengths[bounds[0] : bounds[-1]]
                writer.add_documents(dataset.read(tokens.start, tokens.stop), lengths, np.diff(bounds))
    return IndexedDataset(output)


def _common_record(datasets: list[IndexedDataset]) -> TokenizerRecord | None:
    """Returns the tokenizer record for the merged datasets, and raises if they come from different tokenizers."""
    known = [(dataset.prefix, record) for dataset in datasets if (record := dataset.tokenizer_record)]
    if not known:
        return None
    first_prefix, first = max(known, key=lambda one: one[1].behaviour is not None)
    for prefix, record in known:
        if other := record.difference(first.fingerprint, first.behaviour):
            raise DataError(
                f"{first_prefix} ({first.description}) and {prefix} ({other}) were made with "
                "different tokenizers, so their ids mean different things. Preprocess both with one."
            )
    if not all(record.behaviour for _, record in known):
        first = dataclasses.replace(first, behaviour=None)  # A run then checks the ids themselves.
    for dataset in datasets:
        if not dataset.tokenizer_record:
            # By merging it, the user says that it has the others' tokenizer. Its ids must at least fit.
            check_ids(dataset, range(dataset.num_tokens), first.vocab_size, limit=None)
    if len({record.append_eod for _, record in known} - {None}) > 1:
        logger.warning("Only some of these datasets end their documents with an end-of-document token.")
    if len(known) < len(datasets) or any(record.append_eod != first.append_eod for _, record in known):
        return dataclasses.replace(first, append_eod=None)
    return first
