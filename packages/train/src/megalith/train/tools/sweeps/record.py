"""The record of a sweep's members, sweep.json, and the table of their results."""

import fcntl
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from megalith.train.checkpoint import files
from megalith.train.checkpoint.run_folder import SWEEP_RECORD
from megalith.train.preflight.tables import table

_LOCK = ".sweep.lock"
_VERSION = 2
_ABSENT = "-"

Status = Literal["finished", "paused", "diverged", "failed", "waiting"]


@dataclass
class Outcome:
    """Holds how far one member of a sweep has come."""

    choices: dict[str, str]
    """The value of each swept key."""
    status: Status = "waiting"
    results: dict[str, float | None] = field(default_factory=dict)
    """The step, loss and scores of the exported model or, if there is none yet, the last that were logged."""
    problem: str | None = None
    """The message of the error that stopped it, if any."""
    settings_digest: str = ""
    """A digest of the settings with which it was trained."""


def read_outcomes(folder: Path) -> dict[str, Outcome]:
    """Returns the recorded outcomes by the names of the members' folders, or none if no sweep has run there."""
    if not (folder / SWEEP_RECORD).is_file():
        return {}
    content = files.read_json(folder / SWEEP_RECORD, _VERSION)
    try:
        return {name: Outcome(**outcome) for name, outcome in content["members"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise files.DamagedError(
            f"{folder / SWEEP_RECORD} is damaged ({error}); delete it. The runs stay."
        ) from error


def write_outcome(folder: Path, name: str, outcome: Outcome) -> None:
    """Changes one member's entry. Other sweeps may be recording theirs in the same folder."""
    with (folder / _LOCK).open("w") as lock:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        outcomes = read_outcomes(folder) | {name: outcome}
        files.write_json(
            folder / SWEEP_RECORD, _VERSION, {"members": {k: asdict(v) for k, v in outcomes.items()}}
        )


@dataclass
class Sweep:
    """Holds the result of `sweep`. As text, it is a table with the best member first."""

    folder: Path
    outcomes: dict[str, Outcome]
    """Each member's outcome, by the name of its folder."""
    monitor: str = "val_loss"
    higher_is_better: bool = False
    signal: int | None = None
    """The number of the signal that stopped the sweep, if any did."""

    @property
    def best(self) -> Path | None:
        """Returns the folder of the finished member whose value of `monitor` is best, or None if none has finished."""
        name = min(self.outcomes, key=self._sort_key)
        return self.folder / name if math.isfinite(self._sort_key(name)) else None

    def _sort_key(self, name: str) -> float:
        """Returns a number that is lowest for the best member, and infinite for one that has not finished."""
        outcome = self.outcomes[name]
        value = outcome.results.get(self.monitor)
        if outcome.status != "finished" or value is None:
            return math.inf
        return -value if self.higher_is_better else value

    def __str__(self) -> str:
        """Returns a table of the members' settings and results, best first."""
        ranked = [self.outcomes[name] for name in sorted(self.outcomes, key=self._sort_key)]
        columns = dict.fromkeys(name for outcome in ranked for name in outcome.results)
        by_values = {tuple(one.results.get(name) for one in ranked): name for name in reversed(columns)}
        # A loss with one term is logged twice.
        names = [name for name in columns if name in by_values.values() or not name.endswith("_loss")]
        rows = [
            [*one.choices.values(), one.status, *(_shown(one.results.get(name)) for name in names)]
            for one in ranked
        ]
        keys = list(ranked[0].choices)
        lines = table([[*keys, "status", *names], *rows], left=len(keys) + 1)
        return "\n".join([*lines, *([f"The best {self.monitor}: {self.best}"] if self.best else [])])


def _shown(value: float | None) -> str:
    return _ABSENT if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
