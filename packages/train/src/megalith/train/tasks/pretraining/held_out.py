"""Chooses the documents to validate or test on: those of the part that the run does not also train on."""

import logging

import numpy as np

from megalith.indexed_data import Documents, find_leaks
from megalith.train.errors import TrainError
from megalith.train.interfaces.evaluation import Part
from megalith.train.tasks.pretraining.corpora import Chosen, Corpora
from megalith.train.tasks.pretraining.datasets import shown
from megalith.train.tasks.pretraining.overlap import check_held_out, was_scored

logger = logging.getLogger("megalith.train")

# A dataset of its own with more of its documents in the training data was probably merged into that by mistake.
_MOST_LEAKED = 0.9


def choose_held_out(corpora: Corpora, part: Part) -> tuple[list[Chosen], str | None]:
    """Returns the documents of each dataset that has some to score, and a sentence on any that are left out."""
    if part in corpora.separate_parts:
        check_held_out(corpora, part)
    candidates = {n: documents for n, documents in enumerate(corpora.documents(part)) if documents.numbers}
    leaks = [np.zeros(0, bool)] * len(candidates)
    if not (corpora.data.allow_overlap or corpora.data.mock):
        leaks = find_leaks([*candidates.values()], corpora.documents("training"), corpora.data.cache_dir)
    if part in corpora.separate_parts:
        leaks = [
            _unless_contained(corpora, part, *pair) for pair in zip(candidates.values(), leaks, strict=True)
        ]
    chosen = []
    for (number, documents), is_leaked in zip(candidates.items(), leaks, strict=True):
        one = _without(number, documents, is_leaked)
        # A dataset that the user has named is kept even if it is too small, so that its error says so.
        is_optional = one.left_out or corpora.listings[part].is_shard(number)
        if not is_optional or corpora.count_tokens(one.dataset, one.documents) > _fewest_tokens(corpora):
            chosen.append(one)
    if not (leaked := sum(int(is_leaked.sum()) for is_leaked in leaks)):
        return chosen, None
    total = sum(map(len, leaks))
    outcome = "left out" if chosen else f"left out, so the run has no {part}"
    notice = (
        f"{leaked:,} of the {total:,} {part} documents ({leaked / total:.1%}) are duplicates of training documents, "
        f"and are {outcome}. `megalith preprocess --dedup` removes duplicates."
    )
    logger.log(logging.INFO if chosen else logging.WARNING, notice)
    return chosen, notice


def _without(number: int, documents: Documents, is_leaked: np.ndarray) -> Chosen:
    """Returns the documents that have not leaked."""
    if not is_leaked.any():
        return Chosen(number, documents.dataset, documents.numbers)
    kept = documents.numbers.start + np.flatnonzero(~is_leaked)
    view = documents.dataset.select(kept, by_sequence=documents.by_sequence)
    return Chosen(number, view, range(len(kept)), len(is_leaked) - len(kept))


def _fewest_tokens(corpora: Corpora) -> int:
    """Returns the number of tokens that a dataset must exceed to give a sample."""
    return corpora.data.seq_length if corpora.config.validation.drop_last else 1


def _unless_contained(
    corpora: Corpora, part: Part, documents: Documents, is_leaked: np.ndarray
) -> np.ndarray:
    """Returns the leaks of a dataset that the part names. If nearly all have leaked, it raises.

    A resumed run that has already scored such a dataset goes on with all of it, so that its scores stay comparable.
    """
    if is_leaked.sum() <= _MOST_LEAKED * len(documents.numbers):
        return is_leaked
    if was_scored(corpora, part):
        return np.zeros_like(is_leaked)
    raise TrainError(
        f"{shown(documents.dataset.prefix)} in `data.{part}_prefixes` is contained in `data.prefixes` "
        f"({is_leaked.mean():.0%} of its documents are there), so the {part} loss would say nothing about new "
        "text. Name a dataset that is held out, or add `data.allow_overlap`=true if this is meant."
    )
