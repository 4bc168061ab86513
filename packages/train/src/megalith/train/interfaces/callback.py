"""Code that follows a run, and may end it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from megalith.train.checkpoint.progress import Progress
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.plugin import Plugin

Row = dict[str, Any]


@dataclass
class Run:
    """What a callback is told of the run, and can ask of it."""

    config: RunConfig
    rank: int
    """Only rank 0 should write files."""
    model: nn.Module
    """This rank's part."""
    last_step: int
    note: Callable[[str], None]
    """Shows a line of text, if this is rank 0."""
    _progress: Progress
    wants_stop: bool = False
    wants_pause: bool = False

    @property
    def step(self) -> int:
        """How many have been taken, before any resume too."""
        return self._progress.step

    @property
    def folder(self) -> Path:
        return Path(self.config.run_dir)

    def stop(self) -> None:
        """Makes this step the last: the run validates, saves, exports and tests. Any one rank may ask."""
        self.wants_stop = True

    def pause(self) -> None:
        """Saves after this step and exits; the same command then resumes. Any one rank may ask."""
        self.wants_pause = True


class Callback(Plugin):
    """`callbacks` lists them. Every rank has its own, and calls them in that order. Every method is optional."""

    is_optional = False
    """If true, its failure is a warning, and the run goes on without it."""

    @property
    def name(self) -> str:
        """For messages, and for its state in a checkpoint."""
        return type(self).__name__

    def on_start(self, run: Run) -> None:
        """At each start and resume, once the weights and any state are loaded."""

    def before_step(self, run: Run) -> None:
        """Before a step's batch is taken."""

    def on_step(self, run: Run, row: Row) -> None:
        """After every step, with what metrics.jsonl would get. Numbers that are added to `row` are logged."""

    def on_evaluation(self, run: Run, metrics: Row) -> None:
        """After a validation, and after the test. Numbers that are added to `metrics` are logged."""

    def on_row(self, run: Run, row: Row) -> None:
        """With each row that metrics.jsonl gets."""

    def on_checkpoint(self, run: Run, path: Path) -> None:
        """Once it is complete. Training waits for that if any callback defines this."""

    def on_end(self, run: Run, latest: Row) -> None:
        """When the run has finished, and not when it pauses. `latest` is what `train` returns."""

    def close(self) -> None:
        """However the process's part in the run ends."""

    def state(self) -> Any:
        """What a checkpoint should carry, as JSON can hold it. Rank 0's is saved."""
        return None

    def load_state(self, state: Any) -> None:
        """Takes that back, on every rank."""
