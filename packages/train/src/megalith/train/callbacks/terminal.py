"""A live progress line on standard error, or occasional plain lines where that is no terminal."""

import io
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import IO, Any, cast

from rich.console import Console
from rich.live import Live
from rich.text import Text

from megalith.train.interfaces.callback import Callback, Row, Run

_SECONDS_BETWEEN_PLAIN_LINES = 10
_STEPS_TO_AVERAGE = 200


class _StandardError(io.TextIOBase):
    """Drops what cannot be written: a run outlives its terminal, and the `tee` that a scheduler's signal ends."""

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def isatty(self) -> bool:
        return self._stream.isatty()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    @property
    def _stream(self) -> Any:
        """Returns the real standard error. While the live line shows, rich puts a proxy in `sys.stderr`."""
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)


class Terminal(Callback):
    """Shows the run's progress, notes and validation results on standard error."""

    def __init__(self) -> None:
        self._console = Console(
            file=cast(IO[str], _StandardError()), markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._live = Live(console=self._console, redirect_stdout=False) if self._console.is_terminal else None
        self._recent: deque[tuple[float, float]] = deque(maxlen=_STEPS_TO_AVERAGE)
        self._last_plain_line = -float("inf")

    def on_start(self, run: Run) -> None:
        self._last_step, self._show_progress = run.last_step, run.config.log.progress
        if self._live:
            self._live.start()

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def note(self, text: str) -> None:
        self._console.print(text)

    def on_row(self, run: Run, row: Row) -> None:
        if "loss" in row:
            return
        # A value that only repeats an earlier one under another name, such as a lone set's own, is left out.
        names = {value: name for name, value in reversed(row.items()) if name != "step"}
        values = "  ".join(f"{name} {value:.4g}" for name, value in row.items() if names.get(value) == name)
        self.note(f"step {row['step']}  {values}")

    def on_step(self, run: Run, row: Row) -> None:
        now = time.monotonic()
        self._recent.append((now, row["tokens_per_second"]))
        if not self._show_progress:
            return
        if self._live:
            self._live.update(Text(self._line(row), no_wrap=True, overflow="ellipsis"))
        elif now - self._last_plain_line >= _SECONDS_BETWEEN_PLAIN_LINES or row["step"] == self._last_step:
            self._last_plain_line = now
            self.note(self._line(row))

    def _line(self, row: Row) -> str:
        """Returns the progress line: the step, loss, learning rate, recent speed and time left."""
        recent = self._recent
        speed = len(recent) / sum(1 / tokens_per_second for _, tokens_per_second in recent)
        parts = [f"step {row['step']}/{self._last_step}", f"loss {row['loss']:.4f}", f"lr {row['lr']:.2e}"]
        parts.append(f"{speed:,.0f} tokens/s")
        if "mfu" in row:
            parts.append(f"MFU {row['mfu']:.1%}")
        if len(recent) > 1:
            seconds_per_step = (recent[-1][0] - recent[0][0]) / (len(recent) - 1)
            parts.append(
                f"{timedelta(seconds=round(seconds_per_step * (self._last_step - row['step'])))} left"
            )
        if row["skipped"]:
            parts.append("(skipped)")
        return "  ".join(parts)
