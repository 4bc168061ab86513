"""Compares a checkpoint with the settings that resume from it."""

import copy
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalith.parallel import CheckpointError
from megalith.train.errors import TrainError
from megalith.train.extend.data import TrainingData
from megalith.train.extend.task import Task
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.specs.starting import FREE_MODEL_FIELDS
from megalith.train.optim.schedule import learning_rate
from megalith.train.preflight.timeline import Timeline
from megalith.train.settings.fields import flatten
from megalith.train.settings.optimizers import AdafactorConfig
from megalith.train.settings.run import RunConfig
from megalith.train.settings.versions import upgrade
from megalith.train.storage.checkpoints import Checkpoint
from megalith.train.storage.exports import export_step
from megalith.train.storage.progress import Progress
from megalith.train.storage.run_folder import is_in
from megalith.train.storage.tensors import read_checkpoint_weights

logger = logging.getLogger("megalith.train")

# Sections whose later fields only the user sets.
_NEVER_FILLED_IN = ("model.", "lora.", "optimizer.", "schedule.", "batch.")
_SMALLEST_JUMP = 0.1
_KINDS = ("data.kind", "optimizer.kind")
_LIMITS = ("duration.steps", "duration.epochs", "duration.samples")
# These say where the data is and how it is read, not what it is.
_READING_FIELDS = (
    *("data.workers", "data.mmap", "data.warmup", "data.cache_dir", "data.format", "data.restart"),
    *("data.trust_tokenizer", "data.prefixes", "data.path", "data.train.sources", "data.train.targets"),
    *("data.validation_prefixes", "data.test_prefixes", "data.train.files", "data.validation.targets"),
    *("data.columns", "data.header"),
)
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
    "data.validation.files",
    "data.validation.sources",
    "data.validation.targets",
    "data.validation.micro_batch_size",
    "data.validation.predictions_prefix",
)


def check_same_model(config: RunConfig, task: Task, blueprint: Blueprint, checkpoint: Checkpoint) -> None:
    changes = _changes(config, checkpoint)
    if (other := changes.pop("optimizer.kind", None)) and config.checkpoint.load_optimizer:
        raise TrainError(
            f"cannot resume from {checkpoint.path}: {other}, which cannot use the saved state. Restore that; or add "
            f"`checkpoint.load_optimizer`=false once, to go on with a new optimizer and schedule; or "
            f"{config.new_run_advice}."
        )
    fatal = [
        text
        for field, text in changes.items()
        if field.startswith(("model.", "lora", *_KINDS)) and not field.endswith(FREE_MODEL_FIELDS)
    ]
    if len({task.identity().get("tokenizer"), checkpoint.identity.get("tokenizer")} - {None}) > 1:
        fatal.append("the tokenizer gives other ids")
    if config.checkpoint.load_optimizer and _gains_momentum(config, checkpoint):
        fatal.append(f"{changes['optimizer.beta1']}, but no running mean was saved")
    if "data" in config.plugins and not fatal:
        fatal += _other_shapes(blueprint, checkpoint)[:1]
    if fatal:
        raise TrainError(
            f"cannot resume from {checkpoint.path}: {', '.join(fatal)}. Restore that, or {config.new_run_advice}."
        )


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


def resumed_progress(config: RunConfig, data: TrainingData, checkpoint: Checkpoint) -> Progress:
    """Refuses data in which the checkpoint's position means nothing, unless the run is to begin that data anew."""
    changes, progress = _changes(config, checkpoint), copy.deepcopy(checkpoint.progress)
    other_data = _other_data(config, data, checkpoint, changes)
    if other_data and not config.data.restart:
        raise TrainError(
            f"cannot resume from {checkpoint.path}: {', '.join(other_data)}, so its place in the data means nothing. "
            f"Restore that, or add `data.restart`=true to go on from the start of the new data, or "
            f"{config.new_run_advice}."
        )
    if other_data:
        logger.info(f"The run goes on from the start of its data, since {', '.join(other_data)}.")
        progress.data_position, progress.sample_requests = 0, []

    if any(
        field.startswith((*_LIMITS, "callbacks", "duration.patience", "duration.min_delta"))
        for field in changes
    ):
        progress.is_stopped = False

    progress.began_in_first_release |= checkpoint.config["version"] == 1
    if not config.checkpoint.load_optimizer:
        progress.optimizer_origin = progress.updates

    # A restart happens once: when the same settings run again after a crash, the schedule carries on.
    requests = ("schedule.", "optimizer.lr", "optimizer.roles.", *_LIMITS)
    restarts = config.schedule.restart and (
        other_data or any(field.startswith(requests) for field in changes)
    )
    if restarts or not config.checkpoint.load_optimizer:
        in_steps = config.schedule.unit == "steps"
        progress.schedule_origin = progress.updates if in_steps else progress.updated_samples
    return progress


def stays_finished(config: RunConfig, data: TrainingData, checkpoint: Checkpoint) -> bool:
    """Whether the first release finished this run on data whose epochs are longer now that all of it is read."""
    folder = Path(config.run_dir)
    if not (
        checkpoint.is_from_first_release and is_in(folder, checkpoint) and data.departs_from_first_release()
    ):
        return False
    logger.info(
        "The release that saved the checkpoint drew other samples from this data, so some text may come again."
    )
    is_extended = any(field.startswith(_LIMITS) for field in _changes(config, checkpoint))
    return not is_extended and export_step(folder) >= checkpoint.progress.step


def check_changes(
    config: RunConfig,
    checkpoint: Checkpoint,
    progress: Progress,
    timeline: Timeline,
    validation: str | None,
    any_dtype: bool,
) -> None:
    """Reports the settings that change the rest of the run, and refuses them if there is no rest.

    `validation` is as in a checkpoint. With `any_dtype`, the number format was the machine's choice and not the user's.
    """
    changes, folder = _changes(config, checkpoint), Path(config.run_dir)
    has_restarted_data = progress.data_position != checkpoint.progress.data_position
    if timeline.last_step > progress.step:
        notable = [
            text
            for field, text in changes.items()
            if field.startswith(_SHAPING) and not field.startswith(_READING_FIELDS)
        ]
        if notable and not has_restarted_data:
            logger.warning(
                f"Since the checkpoint, {', '.join(notable)}. "
                "The run goes on from the same step and data position."
            )
        if any(field.startswith(("schedule.", *_LIMITS)) for field in changes):
            _note_jump(config, checkpoint, progress, timeline)
        return
    ignored = (*_NOT_NAMING, *["precision.dtype"] * any_dtype)
    reasons = [
        text for field, text in changes.items() if field.startswith(_NAMING) and not field.startswith(ignored)
    ]
    if has_restarted_data:
        reasons.append("the data is new")
    if len({checkpoint.validation, validation} - {None}) > 1:
        reasons.append("the validation data is new")
    if timeline.is_overshot:
        reasons += [text for field, text in changes.items() if field.startswith("duration.")]
    step = progress.step
    if is_in(folder, checkpoint) and (exported := export_step(folder)) > step:
        step, reasons = exported, [*reasons, f"these settings end at step {step:,}"]
    if reasons:
        raise TrainError(
            f"the run in {checkpoint.path.parent.parent} has reached step {step:,}, so nothing would be trained, but "
            f"{', '.join(reasons)}. To train further, raise `{config.duration.limit_field}`; "
            f"{config.new_run_advice}."
        )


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


def _other_data(
    config: RunConfig, data: TrainingData, checkpoint: Checkpoint, changes: Mapping[str, str]
) -> list[str]:
    if len(data.files) != len(checkpoint.data):
        names = (", ".join(file.name for file in files) for files in (checkpoint.data, data.files))
        return ["the training data was {} and is {}".format(*names)]
    found = [
        f"{new.name} ({new.size}) is not what the run trained on ({old.name}, {old.size})"
        for old, new in zip(checkpoint.data, data.files, strict=True)
        if (old.digest != new.digest if old.digest else old.size != new.size)
    ]
    before, now = (
        data.order_settings(flatten(c)) for c in (checkpoint.config, config.model_dump(mode="json"))
    )
    return found + [changes[field] for field in now if field in changes and before.get(field) != now[field]]


def _changes(config: RunConfig, checkpoint: Checkpoint) -> dict[str, str]:
    """A field that the checkpoint lacks is newer than it, and had its default, unless its whole section was null."""
    first: dict[str, Any] = {
        "optimizer.kind": "adamw",
        "callbacks": [],
    }  # As it was before there was a choice.
    before, now = first | upgrade(flatten(checkpoint.config)), flatten(config.model_dump(mode="json"))
    for field in _KINDS:  # A class may move to another module.
        if before[field].partition(":")[2] == now[field].partition(":")[2] != "":
            before[field] = now[field]
    usual = flatten(config.model_dump(mode="json", exclude_defaults=True))
    grown = [
        field
        for field in now
        if field not in before
        and (_lies_in_null(field, before) or (field in usual and field.startswith(_NEVER_FILLED_IN)))
    ]
    return {
        field: f"`{field}` was {before.get(field)} and is {now.get(field)}"
        for field in (*before, *grown)
        if before.get(field) != now.get(field)
    }


def _lies_in_null(field: str, values: Mapping[str, Any]) -> bool:
    return values.get(field.rpartition(".")[0], 0) is None
