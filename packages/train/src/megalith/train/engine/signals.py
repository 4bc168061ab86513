"""Turns SIGTERM and Ctrl-C into a request that the loop answers at the end of a step."""

import signal
import threading
from typing import Any, Self


class StopRequest:
    """Notes SIGTERM and Ctrl-C inside its context, on the main thread. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        """Installs the handlers of SIGINT and SIGTERM, which only the main thread may do."""
        if threading.current_thread() is threading.main_thread():
            self._earlier = {
                number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        """Records the first signal. After one Ctrl-C the earlier handler is back, so a second one interrupts."""
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, self._earlier[signal.SIGINT])
        self.signal = self.signal or number


def ignore_stop_signals(_: object = None) -> None:
    """Ignores SIGTERM and Ctrl-C in a loader process, which must last until the step has ended."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
