"""A run's folder: which checkpoint to resume from, how a run takes the folder over, and what it keeps there."""

from megalith.train.checkpoint.run_folder.claiming import FolderInUseError, claim, refuse_if_in_use
from megalith.train.checkpoint.run_folder.layout import (
    LOCK,
    METRICS,
    RUN_FILES,
    SUBFOLDER_RUN,
    SWEEP_RECORD,
    WANDB_ID,
    is_in,
)
from megalith.train.checkpoint.run_folder.resolved_config import find_config
from megalith.train.checkpoint.run_folder.resume_point import checkpoint_to_resume, holds_weights_only
from megalith.train.checkpoint.run_folder.retention import best_first, surplus

__all__ = [
    "LOCK",
    "METRICS",
    "RUN_FILES",
    "SUBFOLDER_RUN",
    "SWEEP_RECORD",
    "WANDB_ID",
    "FolderInUseError",
    "best_first",
    "checkpoint_to_resume",
    "claim",
    "find_config",
    "holds_weights_only",
    "is_in",
    "refuse_if_in_use",
    "surplus",
]
