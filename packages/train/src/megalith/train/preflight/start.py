"""Works out where a run starts and ends: at step 0, or where its checkpoint left off."""

from dataclasses import replace
from typing import NamedTuple

from megalith.train.checkpoint.progress import Progress, initial_loss_scale
from megalith.train.interfaces.data import TrainingData
from megalith.train.preflight.resume.changes import Changes, input_checksums
from megalith.train.preflight.resume.model import check_same_frozen_models, check_same_model
from megalith.train.preflight.resume.progress import is_finished, resumed_progress
from megalith.train.preflight.resume.settings import check_changed_settings
from megalith.train.preflight.settling import OpenedTask, SettledRun
from megalith.train.preflight.timeline import Timeline, plan_timeline


class Start(NamedTuple):
    """Holds a run's starting point and length, and what its checkpoints will record of its data."""

    progress: Progress
    timeline: Timeline
    trained_tokens: dict[str, int]
    inputs: dict[str, list[str]]


def plan_start(run: SettledRun, opened: OpenedTask, validation: str | None, *, will_train: bool) -> Start:
    """Returns where the run starts and ends. Raises if it cannot go on from its checkpoint.

    `validation` is the digest of the validation data. Without `will_train`, changed settings are not reported.
    """
    config, data, inputs = run.config, opened.data, input_checksums(run.config)
    if run.resumed is None:
        trained_tokens, progress = data.trained_tokens(None), Progress()
        return Start(progress, plan_timeline(config, run.batch_sizes, data, progress), trained_tokens, inputs)

    changes = Changes(config, run.resumed, inputs)
    check_same_model(changes, opened.plugins.task, opened.blueprint)
    check_same_frozen_models(changes, opened.frozen_digests, opened.blueprint)
    trained_tokens = data.trained_tokens(run.resumed)
    progress = resumed_progress(changes, data)
    timeline = plan_timeline(config, run.batch_sizes, data, progress)
    if is_finished(changes, progress):
        timeline = replace(timeline, last_step=progress.step, total_samples=progress.consumed_samples)
    if will_train:
        is_dtype_auto = run.requested.precision.dtype == "auto"
        check_changed_settings(changes, data, progress, timeline, validation, is_dtype_auto)
    return Start(progress, timeline, trained_tokens, inputs)


def complete_progress(run: SettledRun, data: TrainingData, start: Start) -> None:
    """Adds the loss scale and the order of the remaining samples to the progress of a run that passed its checks."""
    progress, total_samples = start.progress, start.timeline.total_samples
    progress.loss_scale = initial_loss_scale(run.config.precision, progress.loss_scale)
    samples_left = total_samples - progress.consumed_samples
    shortfall = progress.data_position + samples_left - sum(progress.sample_requests)
    if data.epoch_rule == "stream" and shortfall > 0:
        # Asking for more samples in one go would reshuffle those that the run has already seen.
        progress.sample_requests.append(shortfall)
    data.settle(progress, run.resumed, total_samples)
