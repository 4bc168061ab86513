"""Finds the files that stand for a model's source, which may be a run that is still training."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from megalith.indexed_data import is_url
from megalith.train.checkpoint.checkpoints import Checkpoint, checkpoint_folders, checksum, find_checkpoint
from megalith.train.checkpoint.exports import EXPORT, ExportRecord, export_step, has_export
from megalith.train.checkpoint.pretrained.download import download_model
from megalith.train.checkpoint.pretrained.snapshot import Snapshot
from megalith.train.errors import TrainError

MOST_ATTEMPTS = 100
"""How often to try to open a run that keeps deleting its checkpoints."""


class Location(NamedTuple):
    """Says where a model's files are."""

    name: str
    """The source itself or, for a run folder, the path of the export or the checkpoint that stands for it."""
    checkpoint: Checkpoint | None = None
    """The record, if the model is in a checkpoint."""
    snapshot: Snapshot | None = None
    """A stable view of the files, if a run wrote them."""

    @property
    def folder(self) -> Path:
        """Returns the path from which to read the files."""
        return self.snapshot.path if self.snapshot else Path(self.name).expanduser()

    def reading(self) -> AbstractContextManager[None]:
        """Returns a context in which errors name the folder that the user knows, and not the snapshot."""
        return self.snapshot.reading() if self.snapshot else nullcontext()

    def weights_digest(self) -> str | None:
        """Returns a text that differs between the steps of a run, or None for a model that no run wrote."""
        if self.checkpoint:
            return str(self.checkpoint.checksums)
        # An export's record is replaced after its weights, so it may be out of date.
        weights = self.folder / "model.safetensors"
        return checksum(weights) if self.snapshot and weights.exists() else None


def locate(source: str | Path) -> Location:
    """Returns where a source's model is. A run folder stands for its export, or for a checkpoint that is newer."""
    if is_url(source):
        source = download_model(str(source))
    for _ in range(MOST_ATTEMPTS):
        with suppress(FileNotFoundError):
            if location := _try_to_locate(source):
                return location
    raise TrainError(
        f"the run in {Path(source).expanduser()} is still training, and deletes its checkpoints faster than they can "
        "be opened; raise `checkpoint.keep` or `checkpoint.every`."
    )


def _try_to_locate(source: str | Path) -> Location | None:
    """Does what `locate` does, but returns None if the run's checkpoints have changed in the meantime."""
    path = Path(source).expanduser()
    listed = checkpoint_folders(path)
    is_exported, newest = has_export(path), find_checkpoint(path)
    if newest and is_exported and export_step(path) >= newest.progress.step:
        newest = None
    if not newest and not all(folder.exists() for folder in listed):
        return None
    has_trained_weights = is_exported or (newest and newest.progress.updates)
    if not has_trained_weights and (path / "metrics.jsonl").exists():
        if checkpoint_folders(path) != listed:
            return None
        raise TrainError(f"the run in {path} has saved no checkpoint or model yet; let it train further.")
    if newest:
        return Location(str(newest.path), newest, Snapshot(newest.path))
    folder = path / EXPORT if is_exported else path
    if is_exported or ExportRecord.read(folder):
        return Location(str(folder), None, Snapshot(folder))
    return Location(str(source))
