"""Where a run's rows and progress go."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from megalith.train.job import Job
from megalith.train.reporting.loggers import Logger, Row, open_loggers
from megalith.train.reporting.terminal import Terminal

__all__ = ["Reporter", "Row", "open_reporter"]


class Reporter:
    """Only observes. With no arguments it is silent, as on every rank but the first."""

    def __init__(self, loggers: Sequence[Logger] = (), terminal: Terminal | None = None) -> None:
        self._loggers, self._terminal = loggers, terminal

    def log(self, row: Row) -> None:
        """Records a training, validation or test row."""
        for logger in self._loggers:
            logger(row)
        if self._terminal and "loss" not in row:
            self._terminal.show_evaluation(row)

    def show(self, row: Row) -> None:
        """Takes every step's row, for the progress line."""
        if self._terminal:
            self._terminal.show_step(row)

    def note(self, text: str) -> None:
        if self._terminal:
            self._terminal.note(text)


@contextmanager
def open_reporter(job: Job) -> Iterator[Reporter]:
    with ExitStack() as stack:
        loggers = open_loggers(job, stack)
        yield Reporter(
            loggers, stack.enter_context(Terminal(job.timeline.last_step, job.config.log.progress))
        )
