"""Chooses the checkpoint to resume, and passes over those that are damaged."""

import logging
import os
from pathlib import Path

from megalith.train.checkpoint.checkpoints import Checkpoint, checkpoint_folders, list_checkpoints
from megalith.train.checkpoint.run_folder import checkpoint_to_resume
from megalith.train.config.run import RunConfig

logger = logging.getLogger("megalith.train")


def newest_sound_checkpoint(
    config: RunConfig, damaged: tuple[Path, ...]
) -> tuple[Checkpoint | None, tuple[Path, ...]]:
    """Returns the checkpoint to resume, if any, and `damaged` with those added that were passed over.

    Only the small files are verified here. The ranks share the work of verifying the tensors.
    """
    folder, settings = Path(config.run_dir), config.checkpoint
    if settings.resume != "never" and os.path.isdir(folder):  # noqa: PTH112  Never raises.
        readable = {checkpoint.path for checkpoint in list_checkpoints(folder)}
        for path in set(checkpoint_folders(folder)) - readable:
            logger.warning(f"The checkpoint {path} is damaged: its record cannot be read.")
    while found := checkpoint_to_resume(folder, settings.resume, settings.resume_from, damaged):
        if not (damage := found.damage(tensors=False)):
            break
        logger.warning(f"The checkpoint {found.path} is damaged: {damage}.")
        damaged = (*damaged, found.path)
    return found, damaged
