"""The upgrades of a checkpoint that have to wait until a resumed run has opened its data."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from megalith.indexed_data import temperature_probabilities
from megalith.train.migrations.checkpoints import recorded_count

logger = logging.getLogger("megalith.train")


class SavedRun(Protocol):
    """Declares what these functions read of a `Checkpoint`."""

    @property
    def config(self) -> Mapping[str, Any]:
        """Returns the run's config, as nested plain data."""

    @property
    def data(self) -> Sequence[Any]:
        """Returns a `DataFile` for each training file."""

    @property
    def trained_tokens(self) -> Mapping[str, int]:
        """Returns how many tokens of each dataset, by its digest, have been training data."""

    @property
    def validation(self) -> str | None:
        """Returns the digest of the validation data."""


def upgrade_trained_tokens(
    saved: SavedRun, files: Sequence[Any], training_tokens: Callable[[int, str], int]
) -> dict[str, int]:
    """Returns the checkpoint's `trained_tokens`, which the first release did not record.

    `files` are the `DataFile`s of the resumed run. `training_tokens(number, split)` gives the size of the training
    part that a split cuts from the dataset of that number, as it is stored.
    """
    trained = dict(saved.trained_tokens)
    sizes = {file.size for file in saved.data if file.digest is None}
    for number, file in enumerate(files):
        if file.size in sizes:
            trained[file.digest] = training_tokens(number, saved.config["data"]["split"])
    return trained


def recover_mixture(saved: SavedRun, known_lengths: Mapping[str | None, int]) -> dict[str, Any] | None:
    """Returns the fields of the `MixtureRecord` that neither release wrote, if the run's settings tell them.

    `known_lengths` has the number of examples of the files that the resumed run has opened, by their digests.
    """
    data = saved.config["data"]
    lengths = [known_lengths.get(file.digest) or recorded_count(file.size) for file in saved.data]
    if not all(lengths) or data["kind"] not in ("chat", "pairs"):
        return None
    probabilities = data["probabilities"]
    if data["kind"] == "pairs" and len(lengths) == 1:
        probabilities = None
    elif data["kind"] == "pairs" and not probabilities:
        probabilities = temperature_probabilities(lengths, data["temperature"])
    return {
        "files": list(saved.data),
        "lengths": lengths,
        "probabilities": probabilities,
        "seed": saved.config["seed"],
        "shuffle": data["shuffle"],
    }


def keeps_unweighted_digest(saved: SavedRun, unweighted_digest: str, field: str, weights: Any) -> bool:
    """Returns whether a blend's validation digest must go on leaving out its weights, as c52f3ea's did.

    That keeps the run's scores comparable with those of its earlier checkpoints, until the weights change. `field`
    is the field of `data` that gives the weights, and `weights` is its present value.
    """
    return saved.validation == unweighted_digest and saved.config["data"].get(field) == weights


def answer_limit_for_digest(max_new_tokens: int | None) -> int:
    """Returns the limit to put in the digest of a chat's validation data. The default was 128 in c52f3ea."""
    return max_new_tokens or 128


def report_other_samples(saved: SavedRun | None, was_misread: Callable[[], bool]) -> None:
    """Tells the user if the run began with other samples of the same files.

    The first release misread blank pairs, GPT data that is split into sentences, and BERT and T5 data that is not.
    `was_misread` says whether the data is of such a kind. It is called only for that release's checkpoints.
    """
    if saved and _is_from_first_release(saved) and was_misread():
        logger.info(
            "The release that saved the checkpoint drew other samples from this data, so some text may come again."
        )


def finished_unrecorded(saved: SavedRun, is_exported: Callable[[], bool]) -> bool:
    """Returns whether the run ended at this checkpoint, even if its settings now give it more steps.

    The epochs of data that the first release misread are longer now. That release exported a model only at the end of
    a run, which `is_exported` says of the checkpoint's step.
    """
    return _is_from_first_release(saved) and is_exported()


def _is_from_first_release(saved: SavedRun) -> bool:
    return any(file.digest is None for file in saved.data)
