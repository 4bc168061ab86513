"""A progress bar on standard error, or occasional plain lines where that is not a terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import click


@contextlib.contextmanager
def reading_progress(label: str, interval: float = 10.0) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the bytes read and their total. Plain lines are `interval` s apart."""
    if not sys.stderr.isatty():
        yield _plain_lines(label, interval)
        return
    from rich import console, progress

    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


def _plain_lines(label: str, interval: float) -> Callable[[int, int], None]:
    start = last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        now = time.monotonic()
        if now - last < interval:
            return
        last = now
        amount = f"{done / 1e6:,.1f} of {total / 1e6:,.1f} MB ({done / total:.0%})" if total else "reading"
        click.echo(f"{label}: {amount} after {now - start:.0f} s", err=True)

    return report
