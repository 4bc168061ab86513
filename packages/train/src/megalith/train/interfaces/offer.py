"""How a task says that it can do what `test` or `predict` is asked for. The best offer gets the work."""

from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple


class Match(IntEnum):
    """Grades how closely a job fits a request. Among equal matches, the task that is first in the registry wins."""

    MODEL = 1
    """It is the usual job for this kind of model."""
    COLUMNS = 2
    """The files have the columns that the job reads."""
    UNIQUE = 3
    """The model or the files have something that only this job uses, such as a record of its training."""
    OPTION = 4
    """An option asks for the job."""


class Offer(NamedTuple):
    """A job's answer to a request. The command refuses any option or column that the chosen offer does not list."""

    match: Match
    description: str
    """What messages call the job, as in "--window means nothing to a T5"."""
    options: Collection[str] = ()
    """The options that the job honours, by their Python keywords."""
    columns: Sequence[str] = ()
    """The roles that --column may name. In `predict`, a --column without a role is for the first."""
