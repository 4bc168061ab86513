"""Refuses a validation or test dataset that the run also trains on."""

from collections.abc import Mapping, Sequence

import numpy as np

from megalith.indexed_data import IndexedDataset
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.config.run import ValidationConfig
from megalith.train.errors import TrainError
from megalith.train.tasks.pretraining.containment import contained_share
from megalith.train.tasks.pretraining.corpora import shown
from megalith.train.tasks.pretraining.settings import IndexedData

_WINDOWS, _WINDOW_TOKENS = 16, 1 << 12


def check_held_out(
    data: IndexedData,
    part: str,
    scored: Sequence[IndexedDataset],
    training: Mapping[IndexedDataset, int],
    resumed: Checkpoint | None,
) -> None:
    """`scored` are the part's own datasets, and `training` has each training dataset's number of training tokens.

    An overlap that the resumed run already had is accepted.
    """
    if data.allow_overlap:
        return
    field, trained = f"{part}_prefixes", resumed.trained_tokens if resumed else {}
    was_scored = (
        resumed is not None
        and resumed.config["data"].get(field) == getattr(data, field)
        and 0 not in ValidationConfig(**resumed.config["validation"]).limits(part)
    )
    sizes = [dataset.num_tokens for dataset in training]
    unchecked = {one: end for one, end in training.items() if not (was_scored and one.digest in trained)}
    for dataset in scored:
        tokens = dataset.num_tokens
        candidates = (other for other, size in zip(training, sizes, strict=True) if size == tokens)
        twin = next((other for other in candidates if _have_same_tokens(dataset, other)), None)
        was_trained = dataset.digest in trained or (twin is not None and twin.digest in trained)
        if was_scored and was_trained:
            continue
        if twin is None and not was_trained:
            if data.mock or not unchecked or not (share := contained_share(dataset, unchecked)):
                continue
            how = f"is contained in `data.prefixes` ({share:.0%} of its sampled documents are there)"
        elif twin is None:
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
