"""Compares a checkpoint with the settings that resume from it."""

import copy
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from megalith.parallel import CheckpointError
from megalith.tokenize import TokenizerError
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.exports import export_step
from megalith.train.checkpoint.progress import Progress
from megalith.train.checkpoint.run_folder import is_in
from megalith.train.checkpoint.tensors import read_checkpoint_weights
from megalith.train.config.optimizers import AdafactorConfig
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import TrainingData
from megalith.train.interfaces.task import Task
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.specs.starting import FREE_MODEL_FIELDS
from megalith.train.optim.schedule import learning_rate
from megalith.train.preflight.changes import FETCHING, TRAINING_FILES, Changes
from megalith.train.preflight.timeline import Timeline
from megalith.train.tasks.shared.text import find_tokenizer

logger = logging.getLogger("megalith.train")

_SMALLEST_JUMP = 0.1
_LIMITS = ("duration.steps", "duration.epochs", "duration.samples")
# These say where the data is and how it is read, not what it is.
_READING_FIELDS = (
    *FETCHING,
    *TRAINING_FILES,
    *("data.validation_prefixes", "data.test_prefixes", "data.validation.targets"),
    *("data.columns", "data.header"),
)
_VALIDATION_FILES = (
    "data.validation_prefixes",
    "data.validation.files",
    "data.validation.sources",
    "data.validation.targets",
)
# A task fills these in from its data.
_FROM_DATA = ("model.head", "model.decoder_start_id")
_SHAPING = (
    "seed",
    "model.",
    "data.",
    "optimizer.",
    "schedule.",
    "batch.global_size",
    "batch.ramp",
    "batch.stages",
)
# With no step left, other values of these would only put a new name on the old validation scores and weights.
_NAMING = (*_SHAPING, "precision.", "validation.batches", "validation.fraction", "validation.drop_last")
_NOT_NAMING = (
    *_READING_FIELDS,
    "data.test",
    *_VALIDATION_FILES,
    "data.validation.micro_batch_size",
    "data.validation.predictions_prefix",
)


def check_same_model(changes: Changes, task: Task, blueprint: Blueprint) -> None:
    config, checkpoint = changes.config, changes.checkpoint
    if (other := changes.fields.get("optimizer.kind")) and config.checkpoint.load_optimizer:
        raise TrainError(
            f"cannot resume from {checkpoint.path}: {other}, which cannot use the saved state. Restore that; or add "
            f"`checkpoint.load_optimizer`=false once, to go on with a new optimizer and schedule; or "
            f"{config.new_run_advice}."
        )
    if kind := changes.among("data.kind"):
        _refuse(changes, kind)
    fixed = [
        field
        for field in changes.fields
        if field.startswith(("model.", "lora")) and not field.endswith(FREE_MODEL_FIELDS)
    ]
    fatal = [changes.fields[field] for field in fixed]
    if any(field.startswith(_FROM_DATA) for field in fixed):
        files = changes.in_files(*TRAINING_FILES) or changes.among(*TRAINING_FILES)
        fatal = [*changes.among("data.head."), *changes.in_reading(), *files, *fatal]
    if len({task.identity().get("tokenizer"), checkpoint.identity.get("tokenizer")} - {None}) > 1:
        causes = changes.in_tokenizer() if _names_other_tokenizer(changes) else changes.in_reading()
        fatal = [*causes, "the tokenizer gives other ids", *fatal]
    if config.checkpoint.load_optimizer and _gains_momentum(config, checkpoint):
        fatal.append(f"{changes.fields['optimizer.beta1']}, but no running mean was saved")
    if "data" in config.plugins and not fatal and (shapes := _other_shapes(blueprint, checkpoint)):
        fatal += [*changes.in_reading(), shapes[0]]
    if fatal:
        _refuse(changes, fatal)


def check_same_tokenizer(changes: Changes) -> None:
    """For a task that could not be opened, as happens when its data was made with the run's own tokenizer."""
    if "data" not in changes.config.plugins and _names_other_tokenizer(changes):
        _refuse(changes, [*changes.in_tokenizer(), "the tokenizer gives other ids"])


def _names_other_tokenizer(changes: Changes) -> bool:
    saved = changes.checkpoint.identity.get("tokenizer")
    with suppress(TokenizerError):
        named = (
            find_tokenizer(changes.config, changes.checkpoint) if saved and changes.config.tokenizer else None
        )
        return named is not None and named.fingerprint != saved
    return False


def _refuse(changes: Changes, reasons: Sequence[str]) -> NoReturn:
    raise TrainError(
        f"cannot resume from {changes.checkpoint.path}: {_joined(reasons)}. Restore that, or "
        f"{changes.config.new_run_advice}."
    )


def _joined(reasons: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(reasons))


def _gains_momentum(config: RunConfig, checkpoint: Checkpoint) -> bool:
    optimizer = config.optimizer
    return (
        isinstance(optimizer, AdafactorConfig)
        and optimizer.beta1 > 0 == checkpoint.config["optimizer"]["beta1"]
    )


def _other_shapes(blueprint: Blueprint, checkpoint: Checkpoint) -> list[str]:
    try:
        saved = read_checkpoint_weights(checkpoint.path, verify=False).tensors
    except CheckpointError:
        return []  # The ranks pass over a damaged checkpoint.
    before, now = (
        {name: list(t.shape) for name, t in saved.items()},
        {n: list(s) for n, s in blueprint.shapes.items()},
    )
    return [
        f"{name} was {before.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]


def check_same_start(config: RunConfig, checkpoint: Checkpoint) -> None:
    """`init_from` need not exist any more, and may be left out."""
    before, now = checkpoint.config["init_from"], config.init_from
    if now and not (before and Path(before).expanduser().resolve() == Path(now).expanduser().resolve()):
        raise TrainError(
            f"cannot resume from {checkpoint.path}: its run started from {before or 'random weights'}, so the weights "
            f"of {now} (`init_from`) would never be read. Leave that setting out to resume, or {config.new_run_advice}."
        )


def resumed_progress(changes: Changes, data: TrainingData) -> Progress:
    """Refuses data in which the checkpoint's position means nothing, unless the run is to restart its data."""
    config, checkpoint = changes.config, changes.checkpoint
    progress, other_files = copy.deepcopy(checkpoint.progress), changes.in_training_data(data.files)
    before, now = (data.order_settings(c) for c in (changes.now | changes.before, changes.now))
    obstacles = [changes.fields[f] for f in now if f in changes.fields and before.get(f) != now[f]]
    new_blend = []
    if data.goes_on_from(checkpoint):
        new_blend = changes.among(*["data.prefixes"] * bool(other_files), "data.weights")
    else:
        obstacles = other_files + obstacles
    if obstacles and not config.data.restart:
        raise TrainError(
            f"cannot resume from {checkpoint.path}: {_joined(obstacles)}, so its place in the data means nothing. "
            f"Restore that, or add `data.restart`=true to go on from the start of the new data, or "
            f"{config.new_run_advice}."
        )
    if obstacles:
        logger.info(f"The run goes on from the start of its data, since {_joined(obstacles)}.")
    elif new_blend:
        logger.warning(
            f"Since the checkpoint, {_joined(new_blend)}. Each dataset goes on from its own position."
        )
    other_data = obstacles or new_blend
    if other_data and config.data.restart:
        progress.data_position, progress.sample_requests = 0, []
        progress.data_origin = progress.consumed_samples

    if changes.among(*_LIMITS, "callbacks", "duration.patience", "duration.min_delta"):
        progress.is_stopped = False

    progress.began_in_first_release |= checkpoint.config["version"] == 1
    if not config.checkpoint.load_optimizer:
        progress.optimizer_origin = progress.updates

    # A restart happens once: when the same settings run again after a crash, the schedule carries on.
    requests = changes.among("schedule.", "optimizer.lr", "optimizer.roles.", *_LIMITS)
    restarts = config.schedule.restart and (other_data or requests)
    if restarts or not config.checkpoint.load_optimizer:
        in_steps = config.schedule.unit == "steps"
        progress.schedule_origin = progress.updates if in_steps else progress.updated_samples
    return progress


def stays_finished(changes: Changes, data: TrainingData) -> bool:
    """Whether the first release finished this run on data whose epochs are longer now that all of it is read."""
    checkpoint, folder = changes.checkpoint, Path(changes.config.run_dir)
    if not (
        checkpoint.is_from_first_release and is_in(folder, checkpoint) and data.departs_from_first_release()
    ):
        return False
    logger.info(
        "The release that saved the checkpoint drew other samples from this data, so some text may come again."
    )
    return not changes.among(*_LIMITS) and export_step(folder) >= checkpoint.progress.step


def check_changes(
    changes: Changes,
    data: TrainingData,
    progress: Progress,
    timeline: Timeline,
    validation: str | None,
    any_dtype: bool,
) -> None:
    """Reports the settings that change the rest of the run, and refuses them if there is no rest.

    `validation` is as in a checkpoint. With `any_dtype`, the number format was the machine's choice and not the user's.
    """
    config, checkpoint, folder = changes.config, changes.checkpoint, Path(changes.config.run_dir)
    has_restarted_data = progress.data_position != checkpoint.progress.data_position
    if timeline.last_step > progress.step:
        notable = changes.among(*_SHAPING, but=(*_READING_FIELDS, "data.weights"))
        if notable and not has_restarted_data:
            logger.warning(
                f"Since the checkpoint, {', '.join(notable)}. "
                "The run goes on from the same step and data position."
            )
        if changes.among("schedule.", *_LIMITS):
            _note_jump(config, checkpoint, progress, timeline)
        return
    ignored = (*_NOT_NAMING, *["precision.dtype"] * any_dtype)
    reasons = [*changes.among(*_NAMING, but=ignored), *changes.in_training_data(data.files)]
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
            f"{_joined(reasons)}. To train further, raise `{config.duration.limit_field}`; "
            f"{config.new_run_advice}."
        )


def _other_validation(changes: Changes, is_explained: bool) -> list[str]:
    """`is_explained` says that the message already has a setting which may be the cause."""
    causes = changes.in_files(*_VALIDATION_FILES, verb="was validated on") or changes.among(
        *_VALIDATION_FILES
    )
    if not causes and (is_explained or changes.in_reading()):
        return changes.in_reading()
    causes = causes or [f"the content of `{f}` has changed" for f in _VALIDATION_FILES if changes.now.get(f)]
    return ["the validation data is new" + f" ({_joined(causes)})" * bool(causes)]


def _note_jump(config: RunConfig, checkpoint: Checkpoint, progress: Progress, timeline: Timeline) -> None:
    """A schedule of another length or shape may be elsewhere at this step, as in a decay that was branched too late."""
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
