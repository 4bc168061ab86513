"""Reports the settings that change the rest of a resumed run, and refuses them if the run has no steps left."""

import logging
import math
from pathlib import Path

from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.exports import export_step
from megalith.train.checkpoint.progress import Progress
from megalith.train.checkpoint.run_folder import is_in
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import TrainingData
from megalith.train.optim.schedule import learning_rate
from megalith.train.preflight.resume.changes import FETCHING, LIMITS, TRAINING_FILES, Changes, joined
from megalith.train.preflight.timeline import Timeline

logger = logging.getLogger("megalith.train")

_SMALLEST_JUMP = 0.1  # A smaller relative change of the learning rate gets no warning.
# These say where the data is and how it is read, not what it is.
_READING_FIELDS = (
    *FETCHING,
    *TRAINING_FILES,
    *("data.validation_prefixes", "data.test_prefixes", "data.validation.targets"),
    *("data.columns", "data.header", "data.validation_share"),
    "teacher.model",
)
_VALIDATION_FILES = (
    "data.validation_prefixes",
    "data.validation.files",
    "data.validation.sources",
    "data.validation.targets",
)
_AFFECT_TRAINING = (
    "seed",
    "model.",
    "data.",
    "teacher.",
    "optimizer.",
    "schedule.",
    "batch.global_size",
    "batch.ramp",
    "batch.stages",
)
# With no step left, other values of these would make the old scores and weights look like those of new settings.
_AFFECT_RESULT = (
    *_AFFECT_TRAINING,
    "precision.",
    "validation.batches",
    "validation.fraction",
    "validation.drop_last",
)
_FREE_WHEN_FINISHED = (
    *_READING_FIELDS,
    "data.test",
    *_VALIDATION_FILES,
    "data.validation.micro_batch_size",
    "data.validation.predictions_prefix",
)


def check_changed_settings(
    changes: Changes,
    data: TrainingData,
    progress: Progress,
    timeline: Timeline,
    validation: str | None,
    is_dtype_auto: bool,
) -> None:
    """Warns of changed settings if the run has steps left, and otherwise raises if any has changed.

    `validation` is the digest of the validation data. With `is_dtype_auto`, the machine chose the number format.
    """
    if timeline.last_step > progress.step:
        _warn_of_changes(changes, progress, timeline)
    else:
        _refuse_changes(changes, data, progress, timeline, validation, is_dtype_auto)


def _warn_of_changes(changes: Changes, progress: Progress, timeline: Timeline) -> None:
    """Warns of changed settings that affect the rest of the run, and of any jump in the learning rate."""
    has_restarted_data = progress.data_position != changes.checkpoint.progress.data_position
    notable = changes.among(*_AFFECT_TRAINING, but=(*_READING_FIELDS, "data.weights", "data.phases"))
    if notable and not has_restarted_data:
        logger.warning(
            f"Since the checkpoint, {', '.join(notable)}. The run goes on from the same step and data position."
        )
    if changes.among("schedule.", *LIMITS):
        _warn_of_rate_jump(changes.config, changes.checkpoint, progress, timeline)


def _refuse_changes(
    changes: Changes,
    data: TrainingData,
    progress: Progress,
    timeline: Timeline,
    validation: str | None,
    is_dtype_auto: bool,
) -> None:
    """Raises if a finished run's settings are not those that gave its weights and scores."""
    config, checkpoint, folder = changes.config, changes.checkpoint, Path(changes.config.run_dir)
    ignored = (*_FREE_WHEN_FINISHED, *["precision.dtype"] * is_dtype_auto)
    reasons = [*changes.among(*_AFFECT_RESULT, but=ignored), *changes.in_training_data(data.files)]
    if len({checkpoint.validation, validation} - {None}) > 1:
        reasons += _other_validation(changes, is_explained=bool(reasons))
    if timeline.is_overshot:
        reasons += changes.among("duration.")
    step = progress.step
    if is_in(folder, checkpoint) and (exported := export_step(folder)) > step:
        step, reasons = exported, [*reasons, f"`{config.duration.limit_field}` ends it at step {step:,}"]
    if reasons:
        raise TrainError(
            f"the run in {checkpoint.path.parent.parent} has reached step {step:,}, so nothing would be trained, but "
            f"{joined(reasons)}. To train further, raise `{config.duration.limit_field}`; "
            f"{config.new_run_advice}."
        )


def _other_validation(changes: Changes, is_explained: bool) -> list[str]:
    """Returns clauses that say why the validation data differs from the checkpoint's.

    `is_explained` says that the message already names a setting that may be the cause.
    """
    causes = changes.in_files(*_VALIDATION_FILES, verb="was validated on") or changes.among(
        *_VALIDATION_FILES
    )
    if not causes and (is_explained or changes.in_reading()):
        return changes.in_reading()
    causes = causes or [f"the content of `{f}` has changed" for f in _VALIDATION_FILES if changes.now.get(f)]
    return ["the validation data is new" + f" ({joined(causes)})" * bool(causes)]


def _warn_of_rate_jump(
    config: RunConfig, checkpoint: Checkpoint, progress: Progress, timeline: Timeline
) -> None:
    """Warns if the new schedule gives this step another learning rate, as for a decay that is branched too late."""
    schedule, before = config.schedule, checkpoint.metrics.get("lr")
    if not isinstance(before, float) or progress.schedule_origin != checkpoint.progress.schedule_origin:
        return
    elapsed = (
        progress.updates - 1 if schedule.unit == "steps" else progress.updated_samples - timeline.sizes.final
    )
    now = learning_rate(
        schedule,
        config.optimizer.lr,
        timeline.schedule_length,
        max(elapsed, progress.schedule_origin),
        progress.schedule_origin,
    )
    if not math.isclose(now, before, rel_tol=_SMALLEST_JUMP):
        logger.warning(
            f"With this schedule and length, the rate jumps from {before:.3g} to {now:.3g} at the resume."
        )
