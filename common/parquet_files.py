"""Streams the rows of Parquet files. pyarrow is imported only when one is opened."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from .errors import FormatError

_BYTES_AT_ONCE, _ROWS_AT_ONCE = 1 << 20, 128


class ParquetTable:
    """An open Parquet file. `name` is what messages call it."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        from pyarrow import parquet

        self._name = name
        with self._reading():
            self._file = parquet.ParquetFile(file, buffer_size=_BYTES_AT_ONCE, pre_buffer=False)
            self._schema = self._file.schema_arrow

    @property
    def names(self) -> list[str]:
        """Returns the names of the columns, and then those of the fields of their objects, as `a.b`."""
        from pyarrow.types import is_struct

        inner = [leaf.name for field in self._schema if is_struct(field.type) for leaf in field.flatten()]
        return [*self._schema.names, *inner]

    def rows(self, keys: Sequence[str] | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each row's place and values. Only the columns in `keys` are read, or by default all."""
        with self._reading():
            metadata = self._file.metadata
            size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
            at_once = max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE * metadata.num_rows // max(1, size)))
            batches = self._file.iter_batches(at_once, columns=keys, use_threads=False)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                yield f"row {number}", record

    def class_names(self, column: str) -> list[str]:
        """Returns the names that Hugging Face's `datasets` stored for a column of class numbers, or lists of them."""
        try:
            feature = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"][column]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return [str(name) for name in feature["names"]]
        except (TypeError, LookupError, ValueError, AttributeError, RecursionError):
            return []

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turns pyarrow's errors into one that names the file."""
        import pyarrow

        try:
            yield
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise FormatError(
                f"{self._name} is not a whole Parquet file ({error}). Copy or download it again."
            ) from error


def without_added_nulls(value: Any) -> Any:
    """Returns a Parquet cell as it was before it was saved.

    Parquet gives each object every key that any row has, with nulls where a row had none, and it stores a map as
    a list of tuples.
    """
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {key: without_added_nulls(item) for key, item in value.items() if item is not None}
    return [without_added_nulls(item) for item in value] if isinstance(value, list) else value
