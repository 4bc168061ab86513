"""Chooses the checkpoint from which a run resumes. Nothing here writes a file."""

import os
from collections.abc import Collection
from pathlib import Path

from megalith.train.checkpoint.checkpoints import Checkpoint, checkpoint_folders, find_checkpoint
from megalith.train.checkpoint.run_folder.layout import METRICS
from megalith.train.errors import TrainError

# A folder with one of these holds a model of Megatron-LM, Hugging Face, peft or NeMo.
_FOREIGN_MARKS = (
    "latest_checkpointed_iteration.txt",
    "config.json",
    "adapter_config.json",
    "model_config.yaml",
    "?p_rank_00*",
    "common.pt",
)


def holds_weights_only(path: Path) -> bool:
    """Returns whether this is a model that a run can start from, but cannot resume."""
    is_marked = any(any(path.glob(mark)) for mark in _FOREIGN_MARKS)
    is_split_file = path.suffix == ".ckpt" and any(path.parent.glob("?p_rank_00*/*.ckpt"))
    return path.is_file() or is_split_file or (is_marked and not checkpoint_folders(path))


def checkpoint_to_resume(
    folder: Path, resume: str, resume_from: str | None, damaged: Collection[Path] = ()
) -> Checkpoint | None:
    """Returns the checkpoint that a run in this folder resumes from, or None for a fresh start.

    `resume` and `resume_from` are the fields of `checkpoint`. The checkpoints in `damaged` are passed over.
    """
    exists = os.path.isdir(folder)  # noqa: PTH112  Never raises, even for a name that is too long.
    if exists and _holds_foreign_run(folder):
        raise TrainError(
            f"{folder} holds NeMo or Megatron-LM checkpoints, which are never written over; choose another "
            "`run_dir`. To start from the weights of one, name it in `init_from`."
        )
    if resume_from is None and resume == "never":
        return None
    newest = find_checkpoint(folder, damaged) if exists else None
    if resume_from is None:
        if newest is None and exists and checkpoint_folders(folder):
            raise TrainError(
                f"every checkpoint in {folder} is damaged; restore one, or choose another `run_dir`."
            )
        if newest is None and resume == "required":
            raise TrainError(
                f"{folder} has no checkpoint to resume from; change `checkpoint.resume` or `run_dir`."
            )
        return newest if newest and newest.progress.step else None  # A run at step 0 starts afresh.
    if newest and newest.config["checkpoint"]["resume_from"] == resume_from:
        return newest  # This command has run before, and has come further since.
    if found := find_checkpoint(Path(resume_from).expanduser(), damaged):
        return found
    if holds_weights_only(Path(resume_from).expanduser()):
        raise TrainError(
            f"`checkpoint.resume_from` is {resume_from}, whose optimizer state and data position cannot be taken "
            "over. To start from its weights, name it in `init_from` instead."
        )
    what = "damaged" if damaged else "no checkpoint and no run that has one"
    raise TrainError(f"`checkpoint.resume_from` is {resume_from}, which is {what}.")


def _holds_foreign_run(folder: Path) -> bool:
    """Returns whether NeMo or Megatron-LM has saved checkpoints in this folder."""
    marks = ["checkpoints/**/*.ckpt", "latest_checkpointed_iteration.txt"]
    if not (folder / METRICS).exists():  # Our own runs may write archives too.
        marks.append("checkpoints/*.nemo")
    return any(any(folder.glob(mark)) for mark in marks)
