"""A copy of a run's checkpoints in object storage or on another disk, and how a run folder is restored from it.

The mirror is laid out like a run folder. A checkpoint in it is complete once it has its record, which comes last.
"""

import json
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from megalith.indexed_data import Url
from megalith.train._common.atomic import replacing
from megalith.train.checkpoint.checkpoints import RECORD, Checkpoint, list_checkpoints
from megalith.train.checkpoint.files import DamagedError
from megalith.train.checkpoint.run_folder import best_first, checkpoint_to_resume, is_in
from megalith.train.checkpoint.run_folder.layout import METRICS, MIRROR_RECORD, WANDB_ID
from megalith.train.config.run import CheckpointConfig, RunConfig
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")

MIRROR_VERSION = 1
LOGS = (METRICS, WANDB_ID)
"""The files of a run folder that a resume goes on with, besides its checkpoints."""

_START_SECONDS = 20.0  # A wrong address must not hold up the start for long.


class MirrorContents:
    """Lists what a mirror holds. Each record's `path` is where that checkpoint belongs in `folder`."""

    def __init__(self, location: str, folder: Path) -> None:
        self.url, self._folder = Url(location, _START_SECONDS), folder
        # This comes first, since it notices a silent server sooner than a listing does.
        is_claimed = (self.url / MIRROR_RECORD).info() is not None
        self._objects = self.url.objects()
        if not self._objects:
            self.url.check_bucket()
        self.files: dict[str, list[str]] = defaultdict(list)
        """The files of each checkpoint, whether it is complete or not, by its name."""
        for name in self._objects:
            match name.split("/", 2):
                case ["checkpoints", checkpoint, file]:
                    self.files[checkpoint].append(file)
        self.run = self._run_name() if is_claimed else None
        """A name that tells the run apart from all others, if one has claimed the mirror."""
        records = (self._record(name) for name, files in self.files.items() if RECORD in files)
        self.checkpoints = sorted(filter(None, records), key=lambda one: one.progress.step)
        """The complete checkpoints, oldest first."""

    def refuse_other_run(self, *, is_resumed: bool) -> None:
        """Raises if the mirror has checkpoints, unless they are those of the run that `folder` resumes."""
        is_own = is_resumed and self.run == run_name(self._folder)
        # A run that has saved only its initial weights starts afresh, under a new name.
        has_trained = any(one.progress.step for one in self.checkpoints)
        if self.files and (self.run is None or (has_trained and not is_own)):
            raise TrainError(
                f"`checkpoint.mirror` is {self.url}, which holds the checkpoints of another run. Choose another "
                "`checkpoint.mirror` or, to resume that run, an empty `run_dir`."
            )

    def download(self, checkpoint: Checkpoint) -> bool:
        """Copies a checkpoint into the run folder, and returns whether it was intact."""
        name = checkpoint.path.name
        try:
            with replacing(checkpoint.path) as draft:
                for file in self.files[name]:
                    (self.url / f"checkpoints/{name}/{file}").download(draft / file)
                if damage := replace(checkpoint, path=draft).damage():
                    raise DamagedError(damage)
        except DamagedError as error:
            logger.warning(f"The checkpoint {name} in {self.url} is damaged: {error}.")
            return False
        except OSError:
            if not (checkpoint.path / RECORD).exists():  # Otherwise another process was first.
                raise
        return True

    def download_logs(self) -> None:
        """Replaces the run folder's logs with the mirror's, and makes the folder that run's."""
        for name in (*LOGS, MIRROR_RECORD):
            if name in self._objects:
                with replacing(self._folder / name) as draft:
                    (self.url / name).download(draft)

    def _run_name(self) -> str:
        """Returns the run that the mirror's record names. Raises if the record is damaged or of another version."""
        with suppress(ValueError):
            match json.loads((self.url / MIRROR_RECORD).read()):
                case {"version": version, "run": str(run)} if version == MIRROR_VERSION:
                    return run
        raise TrainError(
            f"{self.url / MIRROR_RECORD} is damaged, or from a newer Megalith; upgrade, or restore it."
        )

    def _record(self, name: str) -> Checkpoint | None:
        """Returns a checkpoint's record, or None if an upload has cut it short."""
        with tempfile.TemporaryDirectory() as scratch, suppress(DamagedError):
            (self.url / f"checkpoints/{name}/{RECORD}").download(Path(scratch, RECORD))
            return replace(Checkpoint.read(Path(scratch)), path=self._folder / "checkpoints" / name)
        return None


def run_name(folder: Path) -> str | None:
    """Returns the name under which the run in a folder has claimed its mirror, if it has."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((folder / MIRROR_RECORD).read_bytes())["run"]
    return None


def checkpoints_to_restore(config: RunConfig) -> tuple[MirrorContents, list[Checkpoint]]:
    """Returns the mirror, and those of its checkpoints that are newer than the run folder's. It writes nothing.

    It raises if the mirror belongs to another run.
    """
    settings, folder = config.checkpoint, Path(config.run_dir)
    assert settings.mirror is not None
    mirror, local = MirrorContents(settings.mirror, folder), list_checkpoints(folder)
    newest = mirror.checkpoints[-1] if mirror.checkpoints else None
    # As in a run folder, a `resume_from` that the run has already followed does not take it back there.
    goes_on = settings.resume != "never"
    if newest and settings.resume_from:
        goes_on = newest.config["checkpoint"]["resume_from"] == settings.resume_from
    if local or not goes_on or mirror.run is None:
        is_resumed = bool(local) and goes_on
        if local and not goes_on and settings.resume_from:  # The run may go back to a checkpoint of its own.
            resumed = checkpoint_to_resume(folder, settings.resume, settings.resume_from)
            is_resumed = resumed is not None and is_in(folder, resumed)
        mirror.refuse_other_run(is_resumed=is_resumed)
    reached = local[-1].progress.step if local else -1
    if not (goes_on and newest and newest.progress.step):
        return mirror, []
    return mirror, [one for one in mirror.checkpoints if one.progress.step > reached]


def restore_from_mirror(config: RunConfig) -> None:
    """Downloads the mirror's newest checkpoint, and its best, unless the run folder has come as far.

    Every process of a job may call this at once.
    """
    mirror, wanted = checkpoints_to_restore(config)
    if not wanted:
        return
    # Only the first rank logs, and another may be the one that downloads.
    logger.info(f"Restoring the checkpoint of step {wanted[-1].progress.step:,} from {mirror.url}.")
    with one_at_a_time(Path(config.run_dir, ".mirror.lock")):
        mirror, wanted = checkpoints_to_restore(config)
        if wanted:
            _download(mirror, wanted, config.checkpoint)


@contextmanager
def one_at_a_time(lock_file: Path) -> Iterator[None]:
    """Lets the processes that name the same file into the block one after another, so that only the first downloads."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with lock_file.open("w") as lock:
        with suppress(OSError):  # Some cluster file systems have no locks, and each process then downloads.
            os.lockf(lock.fileno(), os.F_LOCK, 0)
        yield


def _download(mirror: MirrorContents, wanted: list[Checkpoint], settings: CheckpointConfig) -> None:
    """Downloads the newest of these checkpoints that is intact, and before it the best."""
    mirror.download_logs()
    # Which way a score points is known only once the task is open.
    modes = ("min",) if settings.mode != "max" and "loss" in settings.monitor else ("min", "max")
    best = [best_first(wanted, settings.monitor, mode)[0] for mode in modes]
    for checkpoint in best:
        if checkpoint is not wanted[-1] and not checkpoint.path.exists():
            mirror.download(checkpoint)
    for checkpoint in reversed(wanted):
        if (checkpoint.path / RECORD).exists() or mirror.download(checkpoint):
            return
    if not list_checkpoints(wanted[0].path.parent.parent):
        raise TrainError(
            f"every checkpoint in {mirror.url} is damaged; restore one, or choose another mirror."
        )
