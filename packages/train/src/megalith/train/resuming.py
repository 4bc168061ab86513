"""Compares a checkpoint with the settings that resume from it."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.progress import Progress
from megalith.train.storage.checkpoints import Checkpoint
from megalith.train.tasks.base import Task

logger = logging.getLogger("megalith.train")

# These leave the weights' shapes and meaning alone, so a resumed run may change them.
_FREE_MODEL_FIELDS = ("dropout", "init_std", "scaled_init", "balance_weight", "capacity_factor")
# These change how samples are read, not which.
_READING_FIELDS = ("data.workers", "data.mmap", "data.warmup", "data.cache_dir", "data.format")
_SHAPING = ("seed", "model.", "data.", "optimizer.", "schedule.", "batch.global_size", "batch.ramp")


def resumed_progress(config: RunConfig, task: Task, checkpoint: Checkpoint) -> Progress:
    """Refuses changes that cannot work, and reports those that make it another run."""
    before, now = flatten(checkpoint.config), flatten(config.model_dump(mode="json"))
    changes = _changes(before, now)
    fatal = [
        text
        for field, text in changes.items()
        if field.startswith(("model.", "data.kind")) and not field.endswith(_FREE_MODEL_FIELDS)
    ]
    identity, earlier = task.identity(), dict(checkpoint.identity)
    if (
        None not in (tokenizers := {identity.pop("tokenizer"), earlier.pop("tokenizer")})
        and len(tokenizers) > 1
    ):
        fatal.append("the tokenizer gives other ids")
    if fatal:
        raise TrainError(
            f"cannot resume from {checkpoint.path}: {', '.join(fatal)}. "
            "Restore those settings, or choose another `run_dir`."
        )
    notable = [
        text for field, text in changes.items() if field.startswith(_SHAPING) and field not in _READING_FIELDS
    ]
    notable += [
        f"{name} had {earlier[name]} and has {size}"
        for name, size in identity.items()
        if earlier.get(name, size) != size
    ]
    if notable:
        logger.warning(
            f"Since the checkpoint, {', '.join(notable)}. The run goes on from the same step and data position."
        )

    progress = copy.deepcopy(checkpoint.progress)
    # A restart happens once: when the same settings run again after a crash, the schedule carries on.
    is_new_request = any(
        field.startswith(("schedule.", "duration.steps", "optimizer.lr")) for field in changes
    )
    if config.schedule.restart and is_new_request:
        progress.schedule_origin = (
            progress.updates if config.schedule.unit == "steps" else progress.updated_samples
        )
    return progress


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A field that the checkpoint lacks is newer than it, and no change, unless its whole section was null."""
    grown = [
        field for field in now if field not in before and before.get(field.rpartition(".")[0], 0) is None
    ]
    return {
        field: f"`{field}` was {before.get(field)} and is {now.get(field)}"
        for field in (*before, *grown)
        if before.get(field) != now.get(field)
    }
