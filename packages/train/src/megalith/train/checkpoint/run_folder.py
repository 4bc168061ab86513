"""Takes over a run folder for a fresh start or a resume, without losing what an earlier run left there."""

import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from megalith.train.checkpoint import files
from megalith.train.checkpoint.checkpoints import (
    Checkpoint,
    checkpoint_folders,
    find_checkpoint,
    list_checkpoints,
)
from megalith.train.checkpoint.exports import EXPORT, export_step
from megalith.train.checkpoint.pretrained import holds_weights_only
from megalith.train.checkpoint.resolved_config import write_config, written_configs
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError

METRICS = "metrics.jsonl"
WANDB_ID = "wandb_id"
LOCK = ".lock"
RUN_FILES = (METRICS, "checkpoints", EXPORT, "tensorboard", "profile", WANDB_ID)


class FolderInUseError(TrainError):
    """Another process has the run folder."""


def checkpoint_to_resume(
    folder: Path, resume: str, wanted: str | None, damaged: Collection[Path] = ()
) -> Checkpoint | None:
    """Only reads. `resume` and `wanted` are the settings `resume` and `resume_from`. None means a fresh start."""
    exists = os.path.isdir(folder)  # noqa: PTH112  Never raises, even for a name that is too long.
    if exists and _holds_foreign_run(folder):
        raise TrainError(
            f"{folder} holds NeMo or Megatron-LM checkpoints, which are never written over; choose another "
            "`run_dir`. To start from the weights of one, name it in `init_from`."
        )
    if wanted is None and resume == "never":
        return None
    newest = find_checkpoint(folder, damaged) if exists else None
    if wanted is None:
        if newest is None and exists and checkpoint_folders(folder):
            raise TrainError(
                f"every checkpoint in {folder} is damaged; restore one, or choose another `run_dir`."
            )
        if newest is None and resume == "required":
            raise TrainError(
                f"{folder} has no checkpoint to resume from; change `checkpoint.resume` or `run_dir`."
            )
        return newest if newest and newest.progress.step else None  # Step 0 binds a run to nothing yet.
    if newest and newest.config["checkpoint"]["resume_from"] == wanted:
        return newest  # This command has run before, and has come further since.
    if found := find_checkpoint(Path(wanted).expanduser(), damaged):
        return found
    if holds_weights_only(Path(wanted).expanduser()):
        raise TrainError(
            f"`checkpoint.resume_from` is {wanted}, whose optimizer state and data position cannot be taken "
            "over. To start from its weights, name it in `init_from` instead."
        )
    what = "damaged" if damaged else "no checkpoint and no run that has one"
    raise TrainError(f"`checkpoint.resume_from` is {wanted}, which is {what}.")


def _holds_foreign_run(folder: Path) -> bool:
    marks = ["checkpoints/**/*.ckpt", "latest_checkpointed_iteration.txt"]
    if not (folder / METRICS).exists():  # Our own runs may write archives too.
        marks.append("checkpoints/*.nemo")
    return any(any(folder.glob(mark)) for mark in marks)


def refuse_if_in_use(config: RunConfig) -> None:
    """So that a second run need not load its model, on devices that may be taken, before `claim` refuses it."""
    folder = Path(config.run_dir)
    with suppress(OSError), (folder / LOCK).open("r+") as lock:
        _lock(lock, folder, os.F_TEST)


def _lock(lock: IO[str], folder: Path, command: int) -> None:
    try:
        # Unlike flock, this is not inherited by loader processes, so it ends with the run.
        os.lockf(lock.fileno(), command, 0)
    except (BlockingIOError, PermissionError):
        raise FolderInUseError(
            f"another run is using {folder}; stop it, or choose another `run_dir`."
        ) from None
    except OSError:
        pass  # Some cluster file systems have no locks.


@contextmanager
def claim(
    config: RunConfig, resumed: Checkpoint | None, damaged: Collection[Path], has_steps: bool
) -> Iterator[Path | None]:
    """Locks and readies the folder; one rank calls this. Yields where an earlier run's files went, if any."""
    folder = Path(config.run_dir)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("w") as lock:
        _lock(lock, folder, os.F_TLOCK)
        if not resumed and checkpoint_to_resume(folder, config.checkpoint.resume, None, damaged):
            raise FolderInUseError(
                f"another run has trained in {folder} while this one was starting. The same command resumes that "
                "run; or choose another `run_dir`."
            )
        for place, ending in itertools.product((folder, folder / "checkpoints"), ("partial", "deleted")):
            for leftover in filter(Path.is_dir, place.glob(f".*.{ending}")):
                shutil.rmtree(leftover, ignore_errors=True)
        configs = written_configs(folder)
        if resumed and is_in(folder, resumed):
            archive = _rewind(folder, resumed.progress.step)
        else:
            earlier = [folder / name for name in RUN_FILES if (folder / name).exists()]
            archive, configs = files.set_aside(folder, configs + earlier), []
        if has_steps or not configs:  # Otherwise it goes on saying how the model was trained.
            write_config(config, configs)
        yield archive


def is_in(folder: Path, checkpoint: Checkpoint) -> bool:
    return checkpoint.path.resolve().parent == (folder / "checkpoints").resolve()


def _rewind(folder: Path, step: int) -> Path | None:
    """Leaves only what the run had produced up to that step."""
    earlier = {checkpoint.path for checkpoint in list_checkpoints(folder) if checkpoint.progress.step <= step}
    later = [path for path in checkpoint_folders(folder) if path not in earlier]
    archive = files.set_aside(folder, later + [folder / EXPORT] * (export_step(folder) > step))
    if (folder / METRICS).exists():
        if archive:
            shutil.copy(folder / METRICS, archive)
        lines = (folder / METRICS).read_text(encoding="utf-8", errors="replace").split("\n")
        files.write_text(folder / METRICS, "".join(f"{line}\n" for line in lines if _stands(line, step)))
    return archive


def _stands(line: str, step: int) -> bool:
    try:
        row = json.loads(line)
        # The test pass ends the run, so it comes again.
        return row["step"] <= step and "test_loss" not in row
    except (ValueError, KeyError, TypeError):
        return False  # A line that a crash tore.
