"""A progress bar on standard error, or occasional plain lines where that is not a terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Literal

import click

Report = Callable[[int, int], None]


@contextlib.contextmanager
def show_progress(label: str, unit: Literal["bytes", "rows"], interval: float = 10.0) -> Iterator[Report]:
    """Yields a function to call with the amount done and the total. Plain lines are `interval` seconds apart."""
    if not sys.stderr.isatty():
        yield _plain_lines(label, unit, interval)
        return
    from rich import console, progress

    in_bytes = (progress.DownloadColumn(), progress.TransferSpeedColumn())
    amount = in_bytes if unit == "bytes" else (progress.MofNCompleteColumn(),)
    columns = (progress.TextColumn(label), progress.BarColumn(), *amount, progress.TimeRemainingColumn())
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


def _plain_lines(label: str, unit: str, interval: float) -> Report:
    """Returns a function that prints a line of progress, at most once in each interval."""
    start = last = time.monotonic()

    def report(done: int, total: int) -> None:
        """Prints a line of progress, unless the last one was less than `interval` seconds ago."""
        nonlocal last
        now = time.monotonic()
        if now - last < interval:
            return
        last = now
        amount = (
            f"{done / 1e6:,.1f} of {total / 1e6:,.1f} MB" if unit == "bytes" else f"{done:,} of {total:,}"
        )
        state = f"{amount} ({done / total:.0%})" if total else "reading"
        click.echo(f"{label}: {state} after {now - start:.0f} s", err=True)

    return report
