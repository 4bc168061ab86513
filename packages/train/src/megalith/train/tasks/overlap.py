"""Refuses a validation or test dataset that the run also trains on."""

from collections.abc import Sequence

import numpy as np

from megalith.indexed_data import IndexedDataset
from megalith.train.errors import TrainError
from megalith.train.settings.data import IndexedData
from megalith.train.settings.run import ValidationConfig
from megalith.train.storage.checkpoints import Checkpoint
from megalith.train.tasks.corpora import shown

_WINDOWS, _WINDOW_TOKENS = 16, 1 << 12


def check_held_out(
    data: IndexedData,
    part: str,
    scored: Sequence[IndexedDataset],
    training: Sequence[IndexedDataset],
    resumed: Checkpoint | None,
) -> None:
    """`scored` are the part's own datasets. An overlap that the resumed run already had is accepted."""
    if data.allow_overlap:
        return
    field, trained = f"{part}_prefixes", resumed.trained_tokens if resumed else {}
    was_scored = (
        resumed is not None
        and resumed.config["data"].get(field) == getattr(data, field)
        and 0 not in ValidationConfig(**resumed.config["validation"]).limits(part)
    )
    sizes = [dataset.num_tokens for dataset in training]
    for dataset in scored:
        tokens = dataset.num_tokens
        candidates = (other for other, size in zip(training, sizes, strict=True) if size == tokens)
        twin = next((other for other in candidates if _have_same_tokens(dataset, other)), None)
        was_trained = dataset.digest in trained or (twin is not None and twin.digest in trained)
        if (twin is None and not was_trained) or (was_scored and was_trained):
            continue
        if twin is None:
            how = "has been trained on earlier in this run"
        elif twin.prefix == dataset.prefix:
            how = "is in `data.prefixes` too"
        else:
            how = f"has the same tokens as {shown(twin)} in `data.prefixes`"
        raise TrainError(
            f"{shown(dataset)} in `data.{field}` {how}, so the {part} loss would say nothing about new text. Name "
            "a dataset that is held out, or add `data.allow_overlap`=true if this is meant."
        )


def _have_same_tokens(one: IndexedDataset, other: IndexedDataset) -> bool:
    """As far as a sample tells, for two of one size. Their formats, dtypes and cuts into sequences may differ."""
    size = one.num_tokens
    starts = range(0, size, max(_WINDOW_TOKENS, size // _WINDOWS))
    windows = ((start, min(start + _WINDOW_TOKENS, size)) for start in starts)
    return all(np.array_equal(one.read(*window), other.read(*window)) for window in windows)
