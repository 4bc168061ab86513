"""Refuses to validate or test on text that the run trains on, or has trained on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import get_args

import numpy as np

from megalith.indexed_data import IndexedDataset
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.config.run import ValidationConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.evaluation import Part
from megalith.train.migrations.resuming import upgrade_trained_tokens
from megalith.train.tasks.pretraining.corpora import Corpora
from megalith.train.tasks.pretraining.datasets import shown

_WINDOWS, _WINDOW_TOKENS = 16, 1 << 12


def count_trained_tokens(
    corpora: Corpora, files: Sequence[DataFile], earlier: Checkpoint | None
) -> dict[str, int]:
    """Returns, by each dataset's digest, how many of its first tokens are or have been training data.

    `files` describe the training datasets. It raises if `data.split` would now score some of those tokens.
    """

    def stored_training_tokens(number: int, split: str) -> int:
        return corpora.tokens_before(corpora.listings["training"].datasets[number], "validation", split)

    trained = upgrade_trained_tokens(earlier, files, stored_training_tokens) if earlier else {}
    split = corpora.split
    checked = [
        part
        for part in get_args(Part)
        if corpora.is_scored(part) and part not in corpora.separate_parts and not corpora.data.allow_overlap
    ]
    for dataset, file in zip(corpora.datasets["training"], files, strict=True):
        before = trained.get(str(file.digest), 0)
        for part in checked:
            if corpora.tokens_before(dataset, part, split) < before:
                raise TrainError(
                    f"`data.split` ({split}) would score, as {part} data, text of {file.name} that this run has "
                    f"trained on: its first {before / dataset.num_tokens:.0%}. Give training that much; "
                    f"or add `data.allow_overlap`=true if that is meant; or {corpora.config.new_run_advice}."
                )
        trained[str(file.digest)] = max(before, corpora.tokens_before(dataset, "validation", split))
    return trained


def was_scored(corpora: Corpora, part: Part) -> bool:
    """Returns whether the resumed run has already scored this part on the same datasets of its own."""
    resumed, field = corpora.resumed, f"{part}_prefixes"
    return (
        resumed is not None
        and resumed.config["data"].get(field) == getattr(corpora.data, field)
        and 0 not in ValidationConfig(**resumed.config["validation"]).limits(part)
    )


def check_held_out(corpora: Corpora, part: Part) -> None:
    """Raises if the run trains, or has trained, on a dataset of this part, unless the resumed run already did both."""
    if corpora.data.allow_overlap:
        return
    trained, is_known = corpora.resumed.trained_tokens if corpora.resumed else {}, was_scored(corpora, part)
    by_size = defaultdict(list)
    for other in corpora.listings["training"].datasets:
        by_size[other.num_tokens].append(other)
    for dataset in corpora.listings[part].datasets:
        duplicate = next(
            (other for other in by_size[dataset.num_tokens] if _have_same_tokens(dataset, other)), None
        )
        was_trained = dataset.digest in trained or (duplicate is not None and duplicate.digest in trained)
        if is_known if was_trained else duplicate is None:
            continue
        if duplicate is None:
            how = "has been trained on earlier in this run"
        elif duplicate.prefix == dataset.prefix:
            how = "is in `data.prefixes` too"
        else:
            how = f"has the same tokens as {shown(duplicate.prefix)} in `data.prefixes`"
        raise TrainError(
            f"{shown(dataset.prefix)} in `data.{part}_prefixes` {how}, so the {part} loss would say nothing about new "
            "text. Name a dataset that is held out, or add `data.allow_overlap`=true if this is meant."
        )


def _have_same_tokens(one: IndexedDataset, other: IndexedDataset) -> bool:
    """Returns whether two datasets of equal size agree in some sampled windows, whatever their formats and dtypes."""
    size = one.num_tokens
    starts = range(0, size, max(_WINDOW_TOKENS, size // _WINDOWS))
    windows = ((start, min(start + _WINDOW_TOKENS, size)) for start in starts)
    return all(np.array_equal(one.read(*window), other.read(*window)) for window in windows)
