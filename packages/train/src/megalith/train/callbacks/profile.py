"""Traces the chosen steps."""

import logging
from contextlib import ExitStack
from typing import Any

import torch

from megalith.train.interfaces.callback import Callback, Row, Run

logger = logging.getLogger("megalith.train")


class Profiler(Callback):
    """Writes this rank's Chrome trace, which Perfetto opens."""

    def __init__(self) -> None:
        self._profile: Any = None
        self._step = ExitStack()

    def on_start(self, run: Run) -> None:
        first, last = run.config.log.profile_steps or (0, -1)
        self._steps = range(first, last + 1)
        self._path = run.folder / "profile" / f"steps-{first}-{last}-rank-{run.rank}.json"

    def before_step(self, run: Run) -> None:
        if run.step + 1 in self._steps:
            if self._profile is None:
                self._profile = torch.profiler.profile(record_shapes=True)
                self._profile.start()
            self._step.enter_context(torch.profiler.record_function(f"step {run.step + 1}"))

    def on_step(self, run: Run, row: Row) -> None:
        self._step.close()
        if run.step == self._steps[-1]:
            self.close()

    def close(self) -> None:
        """Stops the profiler and writes its trace, even if the run ends among the chosen steps."""
        self._step.close()
        if self._profile is not None:
            profile, self._profile = self._profile, None
            profile.stop()
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                profile.export_chrome_trace(str(self._path))
            except (OSError, RuntimeError) as error:
                logger.warning(f"The trace {self._path} was not written ({error}).")
