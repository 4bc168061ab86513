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
    list_checkpoints,
)
from megalith.train.checkpoint.exports import EXPORT, export_step
from megalith.train.checkpoint.run_folder.layout import LOCK, METRICS, RUN_FILES, is_in
from megalith.train.checkpoint.run_folder.resolved_config import write_config, written_configs
from megalith.train.checkpoint.run_folder.resume_point import checkpoint_to_resume
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError


class FolderInUseError(TrainError):
    """Reports that another process is using the run folder."""


def refuse_if_in_use(config: RunConfig) -> None:
    """Raises if another run has locked the folder.

    `claim` checks this too, but only after the model has been loaded onto devices that may be in use.
    """
    folder = Path(config.run_dir)
    with suppress(OSError), (folder / LOCK).open("r+") as lock:
        _lock(lock, folder, os.F_TEST)


def _lock(lock: IO[str], folder: Path, command: int) -> None:
    """Applies an `os.lockf` command to the folder's lock file, and raises if another run holds the lock."""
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
    """Locks the run folder, and readies it for a fresh start or a resume. Only one rank calls this.

    It yields the folder to which an earlier run's files were moved, if any were. `has_steps` says whether the run has
    anything left to train.
    """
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
        if has_steps or not configs:  # Otherwise the old config still says how the model was trained.
            write_config(config, configs)
        yield archive


def _rewind(folder: Path, step: int) -> Path | None:
    """Leaves only what the run had produced up to that step. Returns the folder to which the rest was moved, if any."""
    earlier = {checkpoint.path for checkpoint in list_checkpoints(folder) if checkpoint.progress.step <= step}
    later = [path for path in checkpoint_folders(folder) if path not in earlier]
    archive = files.set_aside(folder, later + [folder / EXPORT] * (export_step(folder) > step))
    if (folder / METRICS).exists():
        if archive:
            shutil.copy(folder / METRICS, archive)
        lines = (folder / METRICS).read_text(encoding="utf-8", errors="replace").split("\n")
        files.write_text(folder / METRICS, "".join(f"{line}\n" for line in lines if _is_kept_row(line, step)))
    return archive


def _is_kept_row(line: str, step: int) -> bool:
    """Returns whether a line of metrics.jsonl stays when the run resumes from `step`."""
    try:
        row = json.loads(line)
        # The test pass ends a run, so a resumed run logs it again.
        return row["step"] <= step and "test_loss" not in row
    except (ValueError, KeyError, TypeError):
        return False  # A crash has cut this line short.
