"""Lets the processes of one job exchange small messages through the folder that they all write to."""

import contextlib
import hashlib
import json
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from megalith.indexed_data._common.errors import raised_as
from megalith.indexed_data._common.launchers import Process, this_process
from megalith.indexed_data.errors import DataError

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 5.0
_SILENT_SECONDS = 180.0  # A network file system may show a change only after a minute.
_LONGEST_PAUSE = 1.0

T = TypeVar("T")


def launched_process() -> Process:
    """Returns this process's place among those that torchrun, srun, mpirun or Kubeflow started. Alone, it is 0 of 1."""
    with raised_as(DataError):
        return this_process()


class Ranks:
    """The `size` processes of a job, of which this is number `rank`. Each must make the same calls.

    Every rank keeps its messages in a file of its own, and rewrites it regularly to show that it is alive. Only the
    first rank reads all of those files, so the traffic grows no faster than the number of ranks.
    """

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self.rank, self.size, self._folder = rank, size, folder
        self._name = uuid.uuid4().hex  # This tells its messages from those that a killed job has left.
        self._messages: list[Any] = []
        self._writing, self._has_left = threading.Lock(), threading.Event()

    @contextlib.contextmanager
    def joined(self, job: str) -> Iterator[None]:
        """Waits for all ranks, and raises unless they were given the same `job`. Exchanges go inside the block."""
        if self.size == 1:
            yield
            return
        if self.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)
        heartbeat = threading.Thread(target=self._beat, daemon=True)
        heartbeat.start()
        try:
            # The text may list a million files, and every rank reads the messages of all.
            digest = hashlib.sha256(job.encode(errors="surrogatepass")).hexdigest()
            if len(set(self._exchange(digest))) > 1:
                raise DataError(
                    "The ranks were given different inputs or options. Give all the same command, or add --alone and "
                    "an --output-prefix of its own to each."
                )
            yield
        except DataError:
            self._leave(heartbeat)
            raise
        else:
            self._leave(heartbeat)
        finally:
            self._has_left.set()

    def together(self, work: Callable[[], T]) -> list[T]:
        """Returns every rank's result of `work`, which must suit JSON. If it fails on any rank, it raises on all."""
        if self.size == 1:
            return [work()]
        try:
            outcome: dict[str, Any] = {"result": work()}
        except (DataError, OSError) as error:
            # Saying so now keeps the message, even if the job is killed before the others finish.
            logger.warning(
                f"Rank {self.rank} has failed, and waits for the others to finish their parts: {error}"
            )
            outcome = {"error": str(error)}
        outcomes = self._exchange(outcome)
        if errors := [one["error"] for one in outcomes if "error" in one]:
            raise DataError(errors[0])
        return [one["result"] for one in outcomes]

    def _exchange(self, message: Any) -> list[Any]:
        """Returns every rank's message. The first rank collects them, and its own file then holds them all."""
        number = len(self._messages)
        if self.rank > 0:
            self._send([self._name, message])
            everyone = self._receive(0, number, lambda sent: sent[self.rank :][:1] == self._messages[number:])
        else:
            everyone = [[self._name, message], *(self._receive(rank, number) for rank in range(1, self.size))]
            self._send(everyone)
        return [message for _, message in everyone]

    def _receive(self, rank: int, number: int, is_current: Callable[[Any], bool] = bool) -> Any:
        """Waits for a rank's message of that number. Raises if its file has not changed for some minutes."""
        last, changed, pause = None, time.monotonic(), 0.005
        while True:
            with contextlib.suppress(OSError, ValueError):
                if (content := (self._folder / str(rank)).read_bytes()) != last:
                    last, changed = content, time.monotonic()
                messages = json.loads(content)["messages"]
                if len(messages) > number and is_current(messages[number]):
                    return messages[number]
            if time.monotonic() - changed > _SILENT_SECONDS:
                raise DataError(
                    f"Rank {rank} of {self.size} has stopped. The same command goes on from what is finished."
                    if number
                    else f"Rank {rank} of {self.size} has not appeared in {self._folder.parent}. Every rank must run "
                    "the same command, with --output-prefix on a disk that all share. Or add --alone, if this process "
                    "is meant to do all the work."
                )
            if not number:
                self._write()  # The first rank clears the folder when it starts, which may be after this one.
            time.sleep(pause)
            pause = min(1.1 * pause, _LONGEST_PAUSE)

    def _send(self, message: Any) -> None:
        self._messages.append(json.loads(json.dumps(message)))
        self._write()

    def _write(self) -> None:
        """Replaces this rank's file. A failure is passed over, since the next heartbeat tries again."""
        with self._writing, contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._folder / f"{self.rank}.partial"
            draft.write_text(json.dumps({"time": time.time(), "messages": self._messages}))
            draft.replace(self._folder / str(self.rank))

    def _beat(self) -> None:
        while not self._has_left.wait(_HEARTBEAT_SECONDS):
            self._write()

    def _leave(self, heartbeat: threading.Thread) -> None:
        """Removes this rank's file. The first rank's stays until the others have read its last message."""
        self._has_left.set()
        heartbeat.join()
        if self.rank > 0:
            (self._folder / str(self.rank)).unlink(missing_ok=True)
            return
        deadline = time.monotonic() + 6 * _HEARTBEAT_SECONDS
        while len(list(self._folder.glob("*"))) > 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        shutil.rmtree(self._folder, ignore_errors=True)
