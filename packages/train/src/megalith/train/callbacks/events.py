"""Writes TensorBoard's event file. Its own writer has a thread, which answers a full disk with a traceback."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_SECONDS_BETWEEN_FLUSHES = 10


class EventFile:
    """Appends scalars to a new TensorBoard event file."""

    def __init__(self, folder: Path, queue: int, first_step: int) -> None:
        """Opens the file, and tells readers to discard what the folder's earlier files hold from `first_step` on."""
        folder.mkdir(parents=True, exist_ok=True)
        # Readers go by the names' order, and whole seconds would not order two quick starts.
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._records = RecordWriter((folder / name).open("xb"))
        self._queue, self._waiting, self._flushed = queue, 0, time.monotonic()
        self._write(file_version="brain.Event:2")
        for _ in range(2):  # A reader ignores the first that it meets, and earlier files may have had none.
            self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))
        self._records.flush()

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        """Writes a step's scalars, and flushes if enough values or time have accumulated."""
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))
        self._waiting += len(values)
        if self._waiting >= self._queue or time.monotonic() - self._flushed >= _SECONDS_BETWEEN_FLUSHES:
            self._records.flush()
            self._waiting, self._flushed = 0, time.monotonic()

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
