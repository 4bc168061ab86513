"""What the settings of every kind of data share."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
)

from megalith.train.config.section import Section


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Strings = Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]


class AnyData(Section):
    workers: NonNegativeInt = 0
    """Processes that build batches for each rank; 0 uses a background thread."""
    restart: bool = False
    """On a resume with other data or another order, go on from the start of the new data, and do not refuse."""


class EpochData(AnyData):
    shuffle: bool = True
    """Reshuffle the rows each epoch."""
    drop_last: bool = True
    """Skip the rows that do not fill an epoch's last batch."""


class TableData(EpochData):
    """Fine-tuning, on files that are tokenized at the run's start."""

    cache_dir: str | None = None
    """Where the examples of a file of 4 MB or more are kept once they are tokenized; null is ~/.cache/megalith."""


class IgnoredColumns(Section):
    ignore: Strings | None = None
    """Columns that do not matter, although their names suggest that they change what a row means."""
