"""Reads a run folder's metrics and config. It keeps only numbers, so that a long run takes little memory."""

import json
import logging
import math
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from megalith.train.checkpoint.run_folder import SWEEP_RECORD, find_config
from megalith.train.dialects.yaml_file import read_unresolved
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")

BUSIEST_EXPERT = "busiest_expert"
EVALUATION_PREFIXES = ("val_", "validation_", "test_")
LOAD_ROWS = 20
_TRAINING_VALUES = ("loss", "lr", "grad_norm", "tokens_per_second", "mfu", "loss_scale", "batch_size")
_LONGEST_ROW = 1 << 24


@dataclass
class Series:
    """Holds the values of one metric, and the step of each."""

    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


class History:
    """Holds what one run has logged.

    `series` has the finite values of each metric, and `loads` the last few [layers, experts] token counts.
    """

    def __init__(self, run: Path) -> None:
        metrics = run if run.is_file() else run / "metrics.jsonl"
        if not metrics.is_file():
            raise TrainError(f"{run} has no metrics.jsonl. {_suggest(run)}")
        self.folder = metrics.parent
        config = find_config(self.folder)
        self.config: dict[str, Any] = read_unresolved(config) if config.exists() else {}
        self.series: dict[str, Series] = defaultdict(Series)
        self.loads: deque[np.ndarray] = deque(maxlen=LOAD_ROWS)
        self.skipped_steps: list[int] = []
        self.last_step = self.samples = 0
        self._read(metrics)

    def _read(self, metrics: Path) -> None:
        """Adds every row of metrics.jsonl. Damaged rows are left out with a warning, and a file without rows raises."""
        torn = []
        with metrics.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_ROW), b""), 1):
                try:
                    if line.strip():
                        self._add(json.loads(line))
                except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                    torn.append(number)
        if not self.series:
            raise TrainError(f"{metrics} has no rows of a run; wait for its first step, or name another run.")
        if torn:
            logger.warning(f"{metrics}: left out {len(torn):,} damaged row(s), the first at line {torn[0]}.")

    def _add(self, row: dict[str, Any]) -> None:
        """Adds a row's finite values to their curves, and notes its experts' loads and whether it was skipped."""
        step = int(row["step"])
        numbers = {
            name: value
            for name, value in row.items()
            if name in _TRAINING_VALUES or name.startswith(EVALUATION_PREFIXES)
        }
        if row.get("expert_load"):
            loads = np.array(row["expert_load"], float)
            numbers[BUSIEST_EXPERT] = float(relative_loads(loads).max())
            if self.loads and self.loads[-1].shape != loads.shape:
                self.loads.clear()
            self.loads.append(loads)
        for name, value in numbers.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self.series[name].steps.append(step)
                self.series[name].values.append(value)
        if row.get("skipped"):
            self.skipped_steps.append(step)
        self.last_step, self.samples = step, int(row.get("consumed_samples", self.samples))


def runs_in(folder: Path) -> list[Path]:
    """Returns the runs that a folder stands for: a sweep's members and any run of its own, or else just itself."""
    if not (folder / SWEEP_RECORD).is_file():
        return [folder]
    logs = [folder / "metrics.jsonl", *sorted(folder.glob("*=*/metrics.jsonl"))]
    return [log.parent for log in logs if log.is_file() and log.stat().st_size] or [folder]


def relative_loads(loads: np.ndarray) -> np.ndarray:
    """Returns [layers, experts] token counts as multiples of an even share of their layer."""
    return loads * loads.shape[-1] / loads.sum(1, keepdims=True).clip(min=1)


def _suggest(folder: Path) -> str:
    """Returns advice for a folder that is no run, which names any runs directly inside it."""
    inside = sorted(str(path.parent) for path in folder.glob("*/metrics.jsonl"))
    return (
        f"Did you mean {' '.join(inside[:4])}?" if inside else "Name the folder that `megalith train` wrote."
    )
