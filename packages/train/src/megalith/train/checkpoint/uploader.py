"""Keeps a run's mirror up to date, in a background thread of its first rank."""

import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megalith.indexed_data import DataError
from megalith.train.checkpoint import files
from megalith.train.checkpoint.checkpoints import RECORD, Checkpoint
from megalith.train.checkpoint.mirror import LOGS, MIRROR_VERSION, MirrorContents, run_name
from megalith.train.checkpoint.pretrained.snapshot import Snapshot
from megalith.train.checkpoint.run_folder.layout import MIRROR_RECORD

logger = logging.getLogger("megalith.train")

_LONGEST_PAUSE = 30.0
_FINAL_SECONDS = 120.0


class Uploader:
    """Copies each complete checkpoint to the mirror. Training never waits for it, and a failure is tried again.

    `saved` are the run folder's checkpoints, oldest first. `surplus` chooses, from such a list, those to delete. The
    uploader only ever reads the run folder's checkpoints.
    """

    def __init__(
        self,
        location: str,
        folder: Path,
        saved: Sequence[Checkpoint],
        surplus: Callable[[list[Checkpoint]], list[Checkpoint]],
    ) -> None:
        contents = MirrorContents(location, folder)
        contents.refuse_other_run(is_resumed=True)
        self._folder, self._surplus, self._files = folder, surplus, contents.files
        record = json.dumps({"version": MIRROR_VERSION, "run": run_name(folder) or uuid.uuid4().hex})
        files.write_text(folder / MIRROR_RECORD, record)
        (contents.url / MIRROR_RECORD).write(record.encode())
        self._url = replace(contents.url, patience=0)
        # Later checkpoints are from before the run went back to an earlier one. They go once there is a new one.
        reached = saved[-1].progress.step if saved else -1
        self._mirrored = {one.path.name: one for one in contents.checkpoints if one.progress.step <= reached}
        self._may_prune = len(self._mirrored) == len(contents.checkpoints)
        self._waiting = [one for one in saved if one != self._mirrored.get(one.path.name)]
        self._abandoned: list[str] = []
        self._uploading: Checkpoint | None = None
        self._unsent: list[str] = []
        self._problem: Exception | None = None
        self._deadline: float | None = None
        self._changed = threading.Event()
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def add(self, checkpoint: Checkpoint) -> None:
        """Queues a checkpoint that has just been completed."""
        self._waiting.append(checkpoint)
        self._changed.set()

    def abandon(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Has checkpoints deleted that the run has set aside, so that no other machine resumes from them."""
        self._abandoned += [checkpoint.path.name for checkpoint in checkpoints]
        self._changed.set()

    def finish(self, *, waits: bool) -> str | None:
        """Ends the thread after the remaining uploads, for which it `waits` some minutes if they fail.

        Returns a message if the mirror lacks a checkpoint, or still has an abandoned one.
        """
        self._deadline = time.monotonic() + _FINAL_SECONDS * waits
        self._changed.set()
        self._thread.join(None if waits else 0)
        if abandoned := list(self._abandoned):
            return (
                f"{self._url}/checkpoints may still have {', '.join(abandoned)}, with the diverged weights, from which "
                f"the run would resume. {self._problem or 'The run was interrupted.'} Delete them there."
            )
        if not (waiting := list(self._waiting)):
            return None
        return (
            f"the checkpoint of step {waiting[-1].progress.step:,} is not in `checkpoint.mirror`. "
            f"{self._problem or 'The run was interrupted.'} The checkpoint is intact in {self._folder}, and the same "
            "command uploads it."
        )

    def _work(self) -> None:
        """Brings the mirror up to date whenever something has changed, until `finish` is called."""
        pause = None
        while True:
            self._changed.clear()
            is_final = self._deadline is not None
            try:
                self._synchronise()
                self._problem = pause = None
            except Exception as error:  # Whatever has failed, training goes on, and `finish` reports it.
                if self._problem is None:
                    logger.warning(
                        f"The upload to `checkpoint.mirror` has failed, and is tried again: {error}"
                    )
                self._problem, pause = error, min(2 * (pause or 0.5), _LONGEST_PAUSE)
            if is_final and (pause is None or time.monotonic() + pause > (self._deadline or 0)):
                return
            self._changed.wait(pause)

    def _synchronise(self) -> None:
        """Uploads the waiting checkpoints, newest first, and then deletes those that the mirror no longer needs."""
        while self._abandoned:
            self._remove(self._abandoned[0])
            self._abandoned.pop(0)
        while self._waiting:
            checkpoint = self._waiting[-1]
            self._upload(checkpoint)
            self._waiting.remove(checkpoint)
            self._prune()
        self._prune()
        self._upload_logs()

    def _upload(self, checkpoint: Checkpoint) -> None:
        """Uploads a checkpoint, unless the run has deleted it meanwhile. The snapshot outlasts a later deletion.

        After a failure, it goes on with the file that failed.
        """
        try:
            snapshot = Snapshot(checkpoint.path)
        except FileNotFoundError:
            return
        name = checkpoint.path.name
        if checkpoint is not self._uploading or name not in self._files:
            if RECORD in self._files.get(name, ()):
                self._remove(name)  # A record must never stand beside another checkpoint's files.
            self._uploading, self._unsent = checkpoint, _files_in(snapshot.path)
        self._upload_logs()
        while self._unsent:
            self._files[name].append(self._unsent[0])
            (self._url / f"checkpoints/{name}/{self._unsent[0]}").upload(snapshot.path / self._unsent[0])
            self._unsent.pop(0)
        self._mirrored[name], self._may_prune = checkpoint, True

    def _upload_logs(self) -> None:
        for name in LOGS:
            with suppress(FileNotFoundError):
                (self._url / name).write((self._folder / name).read_bytes())

    def _prune(self) -> None:
        """Deletes what interrupted uploads have left, and the old checkpoints that the run folder no longer has."""
        mirrored = sorted(self._mirrored.values(), key=lambda one: one.progress.step)
        if not (mirrored and self._may_prune):
            return
        unfinished = [name for name in self._files if name not in self._mirrored and "step=" in name]
        for name in (
            *unfinished,
            *(old.path.name for old in self._surplus(mirrored) if not old.path.exists()),
        ):
            with suppress(DataError):  # A bucket may forbid deleting, which must not hold up the uploads.
                self._remove(name)

    def _remove(self, name: str) -> None:
        """Deletes a checkpoint from the mirror, beginning with its record."""
        for file in sorted(self._files.get(name, ()), key=lambda file: file != RECORD):
            (self._url / f"checkpoints/{name}/{file}").remove()
            self._mirrored.pop(name, None)
        self._files.pop(name, None)


def _files_in(folder: Path) -> list[str]:
    """Returns the files at any depth of a checkpoint, with its record last. Not all of them have a checksum."""
    found = (Path(place, name) for place, _, names in os.walk(folder, followlinks=True) for name in names)
    return sorted((file.relative_to(folder).as_posix() for file in found), key=lambda name: name == RECORD)
