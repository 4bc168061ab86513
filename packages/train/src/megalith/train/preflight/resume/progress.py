"""Works out a resumed run's position in its data and in its schedule."""

import copy
import logging
from pathlib import Path

from megalith.train.checkpoint.exports import export_step
from megalith.train.checkpoint.progress import Progress
from megalith.train.checkpoint.run_folder import is_in
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import TrainingData
from megalith.train.migrations.resuming import finished_unrecorded
from megalith.train.preflight.resume.changes import LIMITS, Changes, joined

logger = logging.getLogger("megalith.train")


def resumed_progress(changes: Changes, data: TrainingData) -> Progress:
    """Returns the checkpoint's progress, with the data, the optimizer or the schedule restarted if that is asked."""
    config, progress = changes.config, copy.deepcopy(changes.checkpoint.progress)
    has_other_data = _check_data_changes(changes, data)
    if has_other_data and config.data.restart:
        progress.data_position, progress.sample_requests = 0, []
        progress.data_origin = progress.consumed_samples

    if changes.among(*LIMITS, "callbacks", "duration.patience", "duration.min_delta"):
        progress.is_stopped = False
    if not config.checkpoint.load_optimizer:
        progress.optimizer_origin = progress.updates

    # A restart happens once: when the same settings run again after a crash, the schedule carries on.
    has_other_schedule = changes.among("schedule.", "optimizer.lr", "optimizer.roles.", *LIMITS)
    restarts = config.schedule.restart and (has_other_data or has_other_schedule)
    if restarts or not config.checkpoint.load_optimizer:
        in_steps = config.schedule.unit == "steps"
        progress.schedule_origin = progress.updates if in_steps else progress.updated_samples
    return progress


def _check_data_changes(changes: Changes, data: TrainingData) -> bool:
    """Returns whether the training data or its order has changed, and tells the user how.

    It raises if the checkpoint's position means nothing in the new data, unless `data.restart` is set.
    """
    config, checkpoint = changes.config, changes.checkpoint
    other_files = changes.in_training_data(data.files)
    before, now = data.order_settings(changes.now | changes.before), data.order_settings(changes.now)
    obstacles = [changes.fields[f] for f in now if f in changes.fields and before.get(f) != now[f]]
    new_blend = []
    if data.goes_on_from(checkpoint):
        new_blend = changes.among(*["data.prefixes"] * bool(other_files), "data.weights", "data.phases")
    else:
        obstacles = other_files + obstacles
    if obstacles and not config.data.restart:
        raise TrainError(
            f"cannot resume from {checkpoint.path}: {joined(obstacles)}, so its place in the data means nothing. "
            f"Restore that, or add `data.restart`=true to go on from the start of the new data, or "
            f"{config.new_run_advice}."
        )
    if obstacles:
        logger.info(f"The run goes on from the start of its data, since {joined(obstacles)}.")
    elif new_blend:
        logger.warning(
            f"Since the checkpoint, {joined(new_blend)}. Each dataset goes on from its own position."
        )
    return bool(obstacles or new_blend)


def is_finished(changes: Changes, progress: Progress) -> bool:
    """Returns whether the run has ended before its limit, and must stay ended. `progress` is `resumed_progress`."""
    checkpoint, folder = changes.checkpoint, Path(changes.config.run_dir)
    if progress.is_stopped:
        return True
    if changes.among(*LIMITS) or progress.data_position != checkpoint.progress.data_position:
        return False
    return finished_unrecorded(
        checkpoint, lambda: is_in(folder, checkpoint) and export_step(folder) == progress.step
    )
