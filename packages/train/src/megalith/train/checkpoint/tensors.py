"""The weights in a checkpoint, as a model's converters and loaders take them."""

from functools import partial
from pathlib import Path

from megalith.models import LazyTensor, LazyWeights
from megalith.parallel import FROZEN_PART, Peers, SavedTensors
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.errors import TrainError

WEIGHTS = "model."
"""The prefix of the weights' keys."""


def damage_among(checkpoint: Checkpoint, ranks: Peers) -> str:
    """What is wrong with its files, if anything. All of `ranks` must call this, and share the reading."""
    return ", ".join(filter(None, ranks.gather(checkpoint.damage(ranks.rank, ranks.size))))


def frozen_names(folder: Path) -> set[str]:
    """Of the weights that a LoRA run's checkpoint shares with the others."""
    return set(SavedTensors(folder / FROZEN_PART, WEIGHTS))


def read_checkpoint_weights(folder: Path, *, verify: bool = True) -> LazyWeights:
    if verify and (damage := Checkpoint.read(folder).damage()):
        raise TrainError(f"the checkpoint {folder} is damaged: {damage}. Name an earlier one of its run.")
    saved = SavedTensors(folder, WEIGHTS)
    return LazyWeights(
        {name: LazyTensor(saved.shape(name), partial(saved.__getitem__, name)) for name in saved}
    )
