"""Streams the rows of a Parquet file."""

import math
from collections.abc import Iterator
from typing import Any

from megalith.eval._common.parquet import stored_class_names
from megalith.eval._errors import EvalError
from megalith.eval._fields import Place, Records
from megalith.eval._lines import display_name, open_bytes

_ROWS_AT_ONCE = 1024


def read_parquet(path: str) -> Records:
    schemas: list[Any] = []  # It is known once the first row has been read.
    return Records(_rows(path, schemas), class_names=lambda column: stored_class_names(schemas[0], column))


def _rows(path: str, schemas: list[Any]) -> Iterator[tuple[Place, Any]]:
    import pyarrow
    from pyarrow import parquet

    with open_bytes(path) as file:
        try:
            table = parquet.ParquetFile(file)
            schemas.append(table.schema_arrow)
            batches = table.iter_batches(_ROWS_AT_ONCE)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                yield f"row {number}", _as_json_gives(record)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise EvalError(
                f"{display_name(path)} is not a whole Parquet file ({error}); copy it again"
            ) from None


def _as_json_gives(value: Any) -> Any:
    """Numbers are text, and NaN is a missing value."""
    if isinstance(value, dict):
        return {key: _as_json_gives(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_json_gives, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, bool) else str(value)
