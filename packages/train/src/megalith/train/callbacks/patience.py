"""Ends a run whose monitored value has stopped getting better."""

import math
from typing import Any

from megalith.train.interfaces.callback import Callback, Row, Run
from megalith.train.interfaces.evaluation import Direction


class EarlyStopping(Callback):
    """Stops the run after `duration.patience` validations without an improvement.

    `measure` identifies how the value is scored. Values are compared only if it is the same, which after a resume
    it may not be.
    """

    def __init__(self, direction: Direction, measure: list[str]) -> None:
        super().__init__()
        self._sign, self._measure = 1 if direction == "max" else -1, [direction, *measure]
        self._best: float | None = None
        self._waited = 0

    def on_evaluation(self, run: Run, metrics: Row) -> None:
        monitor, duration = run.config.checkpoint.monitor, run.config.duration
        if monitor not in metrics:
            return
        value = self._sign * metrics[monitor]
        if math.isfinite(value) and (self._best is None or value > self._best + duration.min_delta):
            self._best, self._waited = value, 0
            return
        self._waited += 1
        if self._waited >= (duration.patience or 0) and run.step < run.last_step:
            run.note(f"{monitor} has not got better in {self._waited} validation(s), so the run ends early.")
            run.stop()

    def state(self) -> dict[str, Any]:
        return {"measure": self._measure, "best": self._best, "waited": self._waited}

    def load_state(self, state: dict[str, Any]) -> None:
        if state["measure"] == self._measure:
            self._best, self._waited = state["best"], state["waited"]
