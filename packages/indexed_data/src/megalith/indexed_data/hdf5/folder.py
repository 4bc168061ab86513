"""Reads and writes folders of NVIDIA's HDF5 shards for BERT."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from megalith.indexed_data._common.atomic import replacing
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.hdf5.shard import (
    SCHEMA,
    Columns,
    from_batch,
    read_columns,
    read_header,
    to_batch,
    write_columns,
)
from megalith.indexed_data.indexed.dataset import STARTUP_TOKENS
from megalith.indexed_data.indexed.token_ids import first_invalid_id, invalid_id_error
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.source import (
    Batch,
    Dataset,
    SampleSource,
    checked_indices,
    require_at_least,
)

_STARTUP_SHARDS = 16
_ROWS_AT_ONCE = 1024
_DIGEST_TOKENS = 1 << 20


class _RecentShards:
    """Keeps the two shards that were last used in memory, since a batch may span two. It is pickled empty."""

    def __init__(self) -> None:
        self._loaded: dict[Path, Columns] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _RecentShards, ()

    def rows(self, wanted: dict[Path, np.ndarray]) -> dict[Path, Columns]:
        """Returns the wanted rows of each shard, and loads the shards that are not in memory."""
        found = {}
        with self._lock:
            # Those in memory go first, so that none is dropped just before it is needed.
            for path in sorted(wanted, key=lambda path: path not in self._loaded):
                if path not in self._loaded and len(self._loaded) == 2:
                    del self._loaded[next(iter(self._loaded))]
                self._loaded[path] = self._loaded.pop(path) if path in self._loaded else read_columns(path)
                if wanted[path].max() >= len(self._loaded[path]["input_ids"]):
                    raise DataError(f"{path} lost rows while it was in use. Restore it, and start again.")
                found[path] = {name: column[wanted[path]] for name, column in self._loaded[path].items()}
        return found


class Hdf5Samples(Dataset):
    """The BERT samples in one shard, or in every visible file of a folder in the order of their names.

    Shards are loaded whole, two at most, so give `shard_sizes` to the `Sampler`. `vocab_size`,
    `token_types` and `max_length` are the model's limits, and data beyond them is an error.
    `max_predictions` cuts the rows whose list of predictions is full, as NeMo does.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        vocab_size: int | None,
        max_predictions: int | None = None,
        max_length: int | None = None,
        token_types: int = 2,
    ) -> None:
        if max_predictions is not None:
            require_at_least(1, max_predictions=max_predictions)
        self.paths = _find_shards(Path(path).expanduser().absolute())
        headers = [read_header(shard) for shard in self.paths]
        self.shard_sizes, self.seq_length = [header.rows for header in headers], headers[0].seq_length
        self.tokenizer_records = [header.tokenizer_record for header in headers]
        for shard, (_, width, _) in zip(self.paths, headers, strict=True):
            if width != self.seq_length:
                raise DataError(
                    f"{shard} has rows of {width} tokens, and {self.paths[0]} of {self.seq_length}. "
                    "Keep each sequence length in its own folder."
                )
        if max_length is not None and self.seq_length > max_length:
            raise DataError(
                f"{path} has rows of {self.seq_length} tokens, but the model has only {max_length} "
                f"positions. Set max_position_embeddings to {self.seq_length} or more."
            )
        if not any(self.shard_sizes):
            raise DataError(f"{path} has no rows. Make the shards again.")
        self._starts = np.cumsum([0, *self.shard_sizes])
        self._vocab_size, self._token_types, self._max_predictions = vocab_size, token_types, max_predictions
        self._recent = _RecentShards()

        rows_to_check = STARTUP_TOKENS // self.seq_length
        stride = 1 if len(self) <= rows_to_check else -(-len(self.paths) // _STARTUP_SHARDS)
        sampled = self.paths[::stride]
        for shard in sampled:
            columns = read_columns(
                shard, None if len(self) <= rows_to_check else rows_to_check // len(sampled)
            )
            self._decode(shard, np.arange(len(columns["input_ids"])), columns)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def digest(self, tokens: int = _DIGEST_TOKENS) -> str:
        """Returns a digest of each shard's size and first rows, about `tokens` in all. A copy has the same one."""
        digest = hashlib.sha256(str(self.shard_sizes).encode())
        rows = max(1, tokens // (self.seq_length * len(self.paths)))
        for shard in self.paths:
            for column in read_columns(shard, rows).values():
                digest.update(column.astype(np.int64).tobytes())
        return digest.hexdigest()[:32]

    def check_tokenizer(self, fingerprint: str, behaviour: str | None = None) -> None:
        """Raises DataError if a shard is known to come from a tokenizer with another fingerprint or behaviour."""
        for shard, record in zip(self.paths, self.tokenizer_records, strict=True):
            if record and (other := record.difference(fingerprint, behaviour)):
                raise DataError(
                    f"{shard} was made with another tokenizer: {other}. Name that as `--tokenizer`, "
                    "or make the shards again."
                )

    def batch(self, indices: np.ndarray) -> Batch:
        """Returns these rows, with the keys of a batch of `BertSamples`."""
        indices = checked_indices(indices, len(self))
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        places = {self.paths[owner]: owners == owner for owner in np.unique(owners)}
        rows = indices - self._starts[owners]
        wanted = {path: rows[here] for path, here in places.items()}
        batch = {name: np.empty(len(indices), np.int64) for name in ("lengths", "sentence_labels")}
        for name in ("tokens", "token_types", "labels"):
            batch[name] = np.empty((len(indices), self.seq_length), np.int64)
        for path, columns in self._recent.rows(wanted).items():
            for name, values in self._decode(path, wanted[path], columns).items():
                batch[name][places[path]] = values
        return batch

    def _decode(self, path: Path, rows: np.ndarray, columns: Columns) -> Batch:
        """Checks these rows of a shard, and returns them as a batch."""
        columns = {name: column.astype(np.int64) for name, column in columns.items()}
        for name in ("input_ids", "masked_lm_ids"):
            if (found := first_invalid_id(columns[name], self._vocab_size)) is not None:
                row, position = divmod(found, columns[name].shape[1])
                place = f"{path}: {name} at row {rows[row]}, position {position}"
                raise invalid_id_error(place, columns[name][row, position], self._vocab_size)

        def refuse(wrong: np.ndarray, problem: str, fix: str = "Make the shard again.") -> None:
            if wrong.any():
                raise DataError(f"{path}: row {rows[wrong.nonzero()[0][0]]} {problem}. {fix}")

        mask, types = columns["input_mask"], columns["segment_ids"]
        positions, order = columns["masked_lm_positions"], columns["next_sentence_labels"]
        lengths = mask.sum(axis=1, keepdims=True)
        padded_on_the_right = mask == (np.arange(self.seq_length) < lengths)
        refuse(~padded_on_the_right | (lengths == 0), "has an input_mask that is not ones followed by zeros")
        refuse((positions < 0) | (positions >= lengths), "has masked_lm_positions outside its tokens")
        refuse((order < 0) | (order > 1), "has a next_sentence_labels value other than 0 or 1")
        refuse(
            (types < 0) | (types >= self._token_types),
            f"has segment_ids outside 0 to {self._token_types - 1}",
            "Raise `token_types`.",
        )
        return to_batch(columns, self._max_predictions)


def shard_records(path: StrPath) -> Iterator[TokenizerRecord | None]:
    """Yields each shard's tokenizer record. A shard is opened only when its turn comes, and no rows are read."""
    for shard in _find_shards(Path(path).expanduser().absolute()):
        yield read_header(shard).tokenizer_record


def _find_shards(path: Path) -> list[Path]:
    """Returns the file at `path`, or the visible files directly in that folder, sorted by name."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise DataError(f"{path} does not exist. Give an HDF5 file, or a folder of them.")
    shards = sorted(child for child in path.iterdir() if child.is_file() and not child.name.startswith("."))
    if not shards:
        raise DataError(f"{path} holds no files. Give the folder that the HDF5 shards are directly in.")
    return shards


def write_hdf5(
    source: SampleSource,
    folder: StrPath,
    *,
    max_predictions: int,
    rows_per_shard: int = 100_000,
    tokenizer_record: TokenizerRecord | None = None,
    progress: Callable[[int], object] | None = None,
) -> list[Path]:
    """Writes BERT samples as shards in a new or empty folder, which appears when all are complete.

    `progress` is called with each further number of rows done. Returns the shards' paths.
    """
    require_at_least(1, max_predictions=max_predictions, rows_per_shard=rows_per_shard, samples=len(source))
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DataError(
            f"{folder} is not empty, and every file in it would count as a shard. Give --output a new folder."
        )
    shards = [
        range(len(source))[first : first + rows_per_shard] for first in range(0, len(source), rows_per_shard)
    ]
    digits = max(5, len(str(len(shards))))
    names = [f"training_{number:0{digits}}.hdf5" for number in range(len(shards))]
    with replacing(folder) as temporary:
        temporary.mkdir()
        for name, rows in zip(names, shards, strict=True):
            parts = []
            for first in rows[::_ROWS_AT_ONCE]:
                indices = np.arange(first, min(first + _ROWS_AT_ONCE, rows.stop))
                parts.append(from_batch(source.batch(indices), max_predictions))
                if progress:
                    progress(len(indices))
            columns = {key: np.concatenate([part[key] for part in parts]) for key in SCHEMA}
            write_columns(temporary / name, columns, tokenizer_record)
    return [folder / name for name in names]
