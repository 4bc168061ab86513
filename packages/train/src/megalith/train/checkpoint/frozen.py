"""Weights that a run never changes are written once. Each later checkpoint has hard links to their files."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from megalith.parallel import FROZEN_PART, Peers, Shard, save_shards
from megalith.train.checkpoint.checkpoints import Checkpoint, checksum


def save_frozen(
    shards: Mapping[str, Shard], draft: Path, earlier: Checkpoint | None, ranks: Peers
) -> dict[str, str]:
    """Puts them in a checkpoint's draft, and returns the checksums of this rank's share of their files.

    All of `ranks` must call this. Files that have been harmed since the `earlier` checkpoint are written anew.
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
    try:
        return checkpoint is not None and checksum(checkpoint.path / name) == checkpoint.checksums[name]
    except OSError:
        return False


def _link(source: Path, target: Path, names: list[str]) -> None:
    (target / FROZEN_PART).mkdir()
    for name in names:
        try:
            os.link(source / name, target / name)
        except OSError:  # Another disk, or one without hard links.
            shutil.copyfile(source / name, target / name)
