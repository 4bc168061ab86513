"""The base class of callbacks, which observe a run, add to its log, and may stop or pause it."""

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
    """Tells a callback the state of the run, and takes its requests to stop or pause."""

    config: RunConfig
    rank: int
    """This process's global rank. Only rank 0 should write files."""
    _model: Callable[[], nn.Module]
    last_step: int
    note: Callable[[str], None]
    """Shows a line of text, if this is rank 0."""
    _progress: Progress
    wants_stop: bool = False
    wants_pause: bool = False

    @property
    def model(self) -> nn.Module:
        """Returns this rank's part of the model. From then on no CUDA graph is replayed, so hooks and changes work."""
        return self._model()

    @property
    def step(self) -> int:
        """Returns the number of steps taken so far, including those before a resume."""
        return self._progress.step

    @property
    def folder(self) -> Path:
        """Returns the run folder."""
        return Path(self.config.run_dir)

    def stop(self) -> None:
        """Makes this step the last: the run validates, saves, exports and tests. Any one rank may ask."""
        self.wants_stop = True

    def pause(self) -> None:
        """Saves after this step and exits; the same command then resumes. Any one rank may ask."""
        self.wants_pause = True


class Callback(Plugin):
    """Is called at each point of a run, in the order of the `callbacks` setting. Every method is optional.

    Each rank has its own instance.
    """

    is_optional = False
    """Whether an error in the callback only gives a warning, after which the run goes on without it."""
    is_passive = False
    """If true, it only reads what it is shown, so a GPU may begin the next step before `on_step` is called."""

    @property
    def name(self) -> str:
        """Returns the name under which messages and checkpoints know the callback."""
        return type(self).__name__

    def on_start(self, run: Run) -> None:
        """Runs when the run starts or resumes, after the weights and any saved state are loaded."""

    def before_step(self, run: Run) -> None:
        """Runs before each step takes its batch."""

    def on_step(self, run: Run, row: Row) -> None:
        """Runs after each step, with the step's row for metrics.jsonl. Numbers that it adds to `row` are logged."""

    def on_evaluation(self, run: Run, metrics: Row) -> None:
        """Runs after each validation and after the test. Numbers that it adds to `metrics` are logged."""

    def on_row(self, run: Run, row: Row) -> None:
        """Runs for each row that is written to metrics.jsonl."""

    def on_checkpoint(self, run: Run, path: Path) -> None:
        """Runs when a checkpoint is complete. If any callback defines this, training waits for each save."""

    def on_end(self, run: Run, latest: Row) -> None:
        """Runs when the run has finished, but not when it pauses. `latest` is what `train` returns."""

    def close(self) -> None:
        """Runs last, whether the run has finished, paused or failed."""

    def state(self) -> Any:
        """Returns what each checkpoint should store for the callback, as JSON data. Only rank 0's is saved."""
        return None

    def load_state(self, state: Any) -> None:
        """Restores what `state` returned. On a resume, it runs on every rank."""
