"""Which of a run's checkpoints are best, and which can go."""

import re
from contextlib import suppress

from megalith.train.config.data import PairData
from megalith.train.config.run import RunConfig
from megalith.train.storage.checkpoints import Checkpoint


def natural_mode(config: RunConfig) -> str | None:
    """min or max, as the monitored value is a loss or a score. None if it is no value that a run logs."""
    monitor, data = config.checkpoint.monitor, config.data
    if monitor == "step":
        return "max"
    if re.fullmatch(r"(val_)?loss|validation_loss(_.*)?", monitor):
        return "min"
    if monitor.startswith("validation_") and isinstance(data, PairData) and data.validation:
        from megalith.eval import EvalError, Scorer

        with suppress(EvalError):
            return "max" if Scorer(data.validation.metric.name).higher_is_better else "min"
    return None


def mode_of(config: RunConfig) -> str:
    return natural_mode(config) or "min" if config.checkpoint.mode == "auto" else config.checkpoint.mode


def best_first(checkpoints: list[Checkpoint], monitor: str, mode: str) -> list[Checkpoint]:
    """By the monitored value, and then by recency. Those that lack it, or had it on other data, come last."""
    present = next(filter(None, (checkpoint.validation for checkpoint in reversed(checkpoints))), None)

    def merit(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        is_comparable = checkpoint.validation in (None, present) or not monitor.startswith("val")
        value = checkpoint.metrics.get(monitor) if is_comparable else None
        signed = (value or 0) * (1 if mode == "max" else -1)
        return value is not None, signed, checkpoint.progress.step

    return sorted(checkpoints, key=merit, reverse=True)


def surplus(checkpoints: list[Checkpoint], config: RunConfig) -> list[Checkpoint]:
    """Those that are neither the newest nor among the best. `checkpoints` is oldest first."""
    ours = [checkpoint for checkpoint in checkpoints if checkpoint.is_as_saved()]
    ranked = best_first(ours, config.checkpoint.monitor, mode_of(config))
    return [old for old in ranked[config.checkpoint.keep :] if old is not checkpoints[-1]]
