"""Reads a checkpoint's weights and verifies its files, and writes the frozen weights that checkpoints share."""

import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from megalith.models import LazyTensor, LazyWeights
from megalith.parallel import FROZEN_PART, Peers, SavedTensors, Shard, save_shards
from megalith.train.checkpoint.checkpoints import Checkpoint, checksum
from megalith.train.errors import TrainError

WEIGHTS = "model."
"""The prefix of the weights' keys among a checkpoint's tensors."""


def damage_among(checkpoint: Checkpoint, ranks: Peers) -> str:
    """Returns what is wrong with a checkpoint's files, or an empty text.

    All of `ranks` must call this, and they share the reading.
    """
    return ", ".join(filter(None, ranks.gather(checkpoint.damage(ranks.rank, ranks.size))))


def frozen_names(folder: Path) -> set[str]:
    """Returns the names of the frozen weights, which a LoRA run's checkpoints share."""
    return set(SavedTensors(folder / FROZEN_PART, WEIGHTS))


def read_checkpoint_weights(folder: Path, *, verify: bool = True) -> LazyWeights:
    """Returns a checkpoint's weights, each of which is read when it is asked for.

    With `verify`, it first raises if any file differs from its checksum.
    """
    if verify and (damage := Checkpoint.read(folder).damage()):
        raise TrainError(f"the checkpoint {folder} is damaged: {damage}. Name an earlier one of its run.")
    saved = SavedTensors(folder, WEIGHTS)
    return LazyWeights(
        {name: LazyTensor(saved.shape(name), partial(saved.__getitem__, name)) for name in saved}
    )


def save_frozen(
    shards: Mapping[str, Shard], draft: Path, earlier: Checkpoint | None, ranks: Peers
) -> dict[str, str]:
    """Puts the frozen weights in a checkpoint's draft, and returns the checksums of this rank's share of the files.

    They are hard links to the files of the `earlier` checkpoint, unless it has none or they are damaged. All of `ranks`
    must call this.
    """
    sums = {
        name: value
        for name, value in sorted(earlier.checksums.items() if earlier else ())
        if name.startswith(f"{FROZEN_PART}/")
    }
    own = dict([*sums.items()][ranks.rank :: ranks.size])
    is_sound = bool(earlier and sums) and all(_is_as_saved(earlier, name) for name in own)
    if all(ranks.gather(is_sound)) and earlier:
        ranks.from_first(lambda: _link(earlier.path, draft, [*sums]))
        return own
    save_shards(shards, draft / FROZEN_PART, ranks)
    patterns = [f"__{ranks.rank}_*", *[".metadata"] * (ranks.rank == 0)]
    paths = [path for pattern in patterns for path in (draft / FROZEN_PART).glob(pattern)]
    return {f"{FROZEN_PART}/{path.name}": checksum(path) for path in paths}


def _is_as_saved(checkpoint: Checkpoint | None, name: str) -> bool:
    """Returns whether a checkpoint's file can be read and has its recorded checksum."""
    try:
        return checkpoint is not None and checksum(checkpoint.path / name) == checkpoint.checksums[name]
    except OSError:
        return False


def _link(source: Path, target: Path, names: list[str]) -> None:
    """Hard-links the files of the frozen weights into another checkpoint, or copies them where that fails."""
    (target / FROZEN_PART).mkdir()
    for name in names:
        try:
            os.link(source / name, target / name)
        except OSError:  # The two are on different disks, or the file system has no hard links.
            shutil.copyfile(source / name, target / name)
