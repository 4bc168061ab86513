"""The names of the files and folders in a run folder."""

from pathlib import Path

from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.exports import EXPORT

METRICS = "metrics.jsonl"
WANDB_ID = "wandb_id"
LOCK = ".lock"
MIRROR_RECORD = "mirror.json"
"""The file by which a run folder and its mirror know each other."""
RUN_FILES = (METRICS, "checkpoints", EXPORT, "tensorboard", "profile", WANDB_ID, MIRROR_RECORD)
"""What a run writes besides its config. A fresh start moves these to run_<n>/."""
SWEEP_RECORD = "sweep.json"
"""The file that marks a folder as a sweep's, which has a run folder for each member."""
SUBFOLDER_RUN = "megalith"
"""The name of the run folder inside a Megatron-LM model's, for scripts that load from and save to one place."""


def is_in(folder: Path, checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is one of this run folder's own."""
    return checkpoint.path.resolve().parent == (folder / "checkpoints").resolve()
