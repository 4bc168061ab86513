"""Runs commands several at a time under one deadline, so that no error, crash or hang stops the others."""

import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_KEPT_BYTES = 20_000
_SECONDS_TO_DUMP = 1


@dataclass(frozen=True)
class Case:
    name: str
    command: Sequence[str]
    """Passes by exiting 0. It gets SIGUSR1 before it is killed, on which it may print its stack."""
    limit: float = float("inf")
    """Seconds."""


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    """passed, failed, timed out or not run."""
    reason: str = ""
    seconds: float = 0
    output: str = ""
    """The end of what a case printed, unless it passed."""


def run_cases(
    cases: Iterable[Case], jobs: int, deadline: float, folder: Path, environment: Mapping[str, str]
) -> Iterator[Result]:
    """Starts the cases in order and yields each as it ends. `deadline` is a value of `time.monotonic`."""
    waiting, running = deque(cases), []
    try:
        while running or (waiting and time.monotonic() < deadline):
            while waiting and len(running) < jobs and time.monotonic() < deadline:
                running.append(_Running(waiting.popleft(), deadline, folder, environment))
            time.sleep(0.02)
            for process in list(running):
                if result := process.result():
                    running.remove(process)
                    yield result
    finally:
        for process in running:
            process.kill()
    for case in waiting:
        yield Result(case.name, "not run", "the deadline came first")


class _Running:
    def __init__(self, case: Case, deadline: float, folder: Path, environment: Mapping[str, str]) -> None:
        self._name, self._began = case.name, time.monotonic()
        self._end, self._is_late = min(self._began + case.limit, deadline), False
        self._lateness = "the deadline came" if self._end == deadline else f"it may take {case.limit:g} s"
        # A pipe would stay open for as long as any of the case's own children lives.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            case.command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def result(self) -> Result | None:
        """None while it runs."""
        status, now = self._process.poll(), time.monotonic()
        if status is None and not self._is_late and now >= self._end:
            self._is_late, self._end = True, now + _SECONDS_TO_DUMP
            self._process.send_signal(signal.SIGUSR1)
        if status is None and now < self._end:
            return None
        output, seconds = self._output(), round(now - self._began, 1)
        self.kill()
        if self._is_late:
            return Result(self._name, "timed out", self._lateness, seconds, output)
        if status:
            return Result(self._name, "failed", _cause(status, output), seconds, output)
        return Result(self._name, "passed", seconds=seconds)

    def kill(self) -> None:
        """With its ranks and workers. A process that is stuck in a driver may never end, so the wait is short."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        self._log.close()

    def _output(self) -> str:
        start = max(os.fstat(self._log.fileno()).st_size - _KEPT_BYTES, 0)
        return os.pread(self._log.fileno(), _KEPT_BYTES, start).decode(errors="replace")


def _cause(status: int, output: str) -> str:
    if status < 0:
        return f"crashed: {signal.strsignal(-status)}"
    lines = output.strip().splitlines() or [f"exit status {status}"]
    # Pytest marks an error's lines with E; Python's own traceback ends with it.
    return next((line[1:].strip() for line in lines if line.startswith("E  ")), lines[-1])[:300]
