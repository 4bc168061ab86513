"""Reads and writes one shard in NVIDIA's HDF5 format for BERT, and converts its rows to batches and back."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord, format_record, parse_record
from megalith.indexed_data.samples.source import NO_LABEL, Batch

Columns = dict[str, np.ndarray]

LONGEST_ROW = 1 << 20
MOST_TOKENS = 1 << 32
_RECORD_ATTRIBUTE = "megalith"

# Each column's shape and the type that we write. R counts rows, L the tokens of a row, and P its predictions.
SCHEMA = {
    "input_ids": ("RL", np.int32),
    "input_mask": ("RL", np.int8),
    "segment_ids": ("RL", np.int8),
    "masked_lm_positions": ("RP", np.int32),
    "masked_lm_ids": ("RP", np.int32),
    "next_sentence_labels": ("R", np.int8),
}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Opens a shard for reading, and turns h5py's errors into one that names the file."""
    import h5py

    if not h5py.is_hdf5(path):
        raise DataError(
            f"{path} is not an HDF5 file. A folder of shards must hold nothing else; move it out."
        )
    try:
        try:
            file = h5py.File(path, "r", locking=False)  # Locks fail on many network disks.
        except OSError:  # Within one process, all who open a file must lock it alike.
            file = h5py.File(path, "r")
        with file:
            yield file
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"{path} is truncated or damaged ({error}). Copy it or make it again.") from error


class Header(NamedTuple):
    """Holds what is known of a shard without reading its rows."""

    rows: int
    seq_length: int
    tokenizer_record: TokenizerRecord | None


def read_header(path: Path) -> Header:
    """Returns a shard's header, after checking its schema and its sizes, so that nothing huge is allocated."""
    sizes: dict[str, int] = {}
    with _opened(path) as file:
        if missing := [name for name in SCHEMA if name not in file or not hasattr(file[name], "shape")]:
            raise DataError(
                f"{path} has no {', '.join(missing)}. A shard in NVIDIA's BERT format has "
                f"{', '.join(SCHEMA)}; `megalith data to-hdf5` writes one."
            )
        for name, (axes, _) in SCHEMA.items():
            shape, dtype = file[name].shape or (), file[name].dtype
            wanted = tuple(sizes.get(axis, axis) for axis in axes)
            if (
                len(shape) != len(axes)
                or shape != tuple(map(sizes.setdefault, axes, shape))
                or 0 in shape[1:]
            ):
                raise DataError(
                    f"{path}: {name} has the shape {shape}, where ({', '.join(map(str, wanted))}) is "
                    "expected (R rows, L tokens, P predictions). Make the shard again."
                )
            if dtype.kind not in "iub":
                raise DataError(f"{path}: {name} holds {dtype}, not whole numbers. Make the shard again.")
        if (
            max(sizes["L"], sizes["P"]) > LONGEST_ROW
            or sizes["R"] * max(sizes["L"], sizes["P"]) > MOST_TOKENS
        ):
            raise DataError(
                f"{path} claims {sizes['R']:,} rows of {sizes['L']:,} tokens and {sizes['P']:,} predictions. A shard "
                f"may hold {MOST_TOKENS:,} tokens, {LONGEST_ROW:,} in a row. Make smaller shards."
            )
        if unwritten := [name for name in SCHEMA if not _is_written(file[name])]:
            raise DataError(f"{path}: part of {unwritten[0]} was never written. Copy it or make it again.")
        return Header(sizes["R"], sizes["L"], parse_record(file.attrs.get(_RECORD_ATTRIBUTE)))


def _is_written(column: Any) -> bool:
    """Returns whether all of a column is stored. HDF5 would give zeros for any part that is not."""
    if column.is_virtual:
        sources = column.virtual_sources()
        for source in sources:
            _check_source(Path(column.file.filename), source.file_name, source.dset_name)
        return sum(source.vspace.get_select_npoints() for source in sources) >= column.size
    if column.chunks is None:
        return column.id.get_storage_size() == column.nbytes
    grid = (-(-size // chunk) for size, chunk in zip(column.shape, column.chunks, strict=True))
    return column.id.get_num_chunks() == math.prod(grid)


def _check_source(shard: Path, file_name: str, name: str) -> None:
    """Raises unless the file behind a virtual dataset is complete, and is where HDF5 looks for it."""
    places = (
        [shard]
        if file_name == "."
        else [shard.parent / file_name, Path(file_name), shard.parent / Path(file_name).name]
    )
    if (found := next(filter(Path.is_file, places), None)) is not None:
        with _opened(found) as file:
            if name in file and (file[name].is_virtual or _is_written(file[name])):
                return
    raise DataError(
        f"{shard} takes its data from {name} in {file_name}, which is missing or incomplete. Copy that file too."
    )


def read_columns(path: Path, num_rows: int | None = None) -> Columns:
    """Returns the first `num_rows` rows of a shard, or by default all of them."""
    with _opened(path) as file:
        return {name: file[name][:num_rows] for name in SCHEMA}


def write_columns(path: Path, columns: Columns, record: TokenizerRecord | None) -> None:
    """Writes a shard, with the tokenizer's record if there is one."""
    import h5py

    # From this version of the format on, all its structure has checksums; gzip's cover the rest.
    with h5py.File(path, "w", libver=("v110", "v110")) as file:
        if record:
            file.attrs[_RECORD_ATTRIBUTE] = np.bytes_(format_record(record))
        for name in SCHEMA:
            file.create_dataset(name, data=columns[name], compression="gzip")


def to_batch(columns: Columns, max_predictions: int | None) -> Batch:
    """Returns a shard's rows as a batch, with `labels` in place of the lists of masked positions and ids."""
    positions = columns["masked_lm_positions"]
    listed = np.logical_and.accumulate(positions != 0, axis=1)  # [CLS] is never predicted: 0 ends the list.
    if max_predictions is not None:
        listed[listed[:, -1], max_predictions:] = False  # As in NeMo, only full lists are cut.
    labels = np.full(columns["input_ids"].shape, NO_LABEL, np.int64)
    labels[listed.nonzero()[0], positions[listed]] = columns["masked_lm_ids"][listed]
    return {
        "tokens": columns["input_ids"],
        "token_types": columns["segment_ids"],
        "lengths": columns["input_mask"].sum(axis=1),
        "labels": labels,
        "sentence_labels": columns["next_sentence_labels"],
    }


def from_batch(batch: Batch, max_predictions: int) -> Columns:
    """Returns a batch as a shard's columns, and raises if a row has more labels than a shard can hold."""
    predicted = batch["labels"] != NO_LABEL
    counts = predicted.sum(axis=1)
    if counts.max() > max_predictions or predicted[:, 0].any():
        raise DataError(
            f"A shard holds {max_predictions} labels a row, and none at position 0; these samples have "
            f"up to {counts.max()}. Raise max_predictions, or build the samples with the same limit."
        )
    real = np.arange(batch["tokens"].shape[1]) < batch["lengths"][:, None]
    listed = np.arange(max_predictions) < counts[:, None]
    positions, ids = np.zeros((2, *listed.shape), np.int64)
    positions[listed], ids[listed] = predicted.nonzero()[1], batch["labels"][predicted]
    columns = {
        "input_ids": batch["tokens"] * real,
        "input_mask": real,
        "segment_ids": batch["token_types"],
        "masked_lm_positions": positions,
        "masked_lm_ids": ids,
        "next_sentence_labels": batch.get("sentence_labels", np.zeros(len(real))),
    }
    return {name: columns[name].astype(dtype) for name, (_, dtype) in SCHEMA.items()}
