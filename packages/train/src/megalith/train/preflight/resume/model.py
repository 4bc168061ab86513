"""Refuses to resume a checkpoint with another model, tokenizer, optimizer or `init_from`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from megalith.parallel import CheckpointError
from megalith.tokenize import TokenizerError
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.tensors import read_checkpoint_weights
from megalith.train.config.optimizers import AdafactorConfig
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.task import Task
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.specs.starting import FREE_MODEL_FIELDS
from megalith.train.preflight.resume.changes import TRAINING_FILES, Changes, joined
from megalith.train.tasks.shared.text import find_tokenizer

# A task fills these in from its data.
_FROM_DATA = ("model.head", "model.decoder_start_id")


def check_same_model(changes: Changes, task: Task, blueprint: Blueprint) -> None:
    """Raises if the checkpoint's weights or optimizer state cannot be used with the present settings."""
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


def check_same_frozen_models(changes: Changes, digests: Mapping[str, str], blueprint: Blueprint) -> None:
    """Raises if a frozen model, such as the teacher, has other weights than when the checkpoint was saved."""
    for (key, digest), frozen in zip(digests.items(), blueprint.frozen_models.values(), strict=True):
        if changes.checkpoint.identity.get(key, digest) != digest:
            cause = f"{frozen.spec.name} has other weights than the run has used so far"
            _refuse(changes, [*changes.among("teacher.model"), cause])


def check_same_tokenizer(changes: Changes) -> None:
    """Raises if the settings name another tokenizer than the checkpoint's.

    This is for a task that could not be opened, as happens when its data was made with the checkpoint's tokenizer.
    """
    if "data" not in changes.config.plugins and _names_other_tokenizer(changes):
        _refuse(changes, [*changes.in_tokenizer(), "the tokenizer gives other ids"])


def _names_other_tokenizer(changes: Changes) -> bool:
    """Returns whether the settings name a tokenizer that differs from the checkpoint's."""
    saved = changes.checkpoint.identity.get("tokenizer")
    with suppress(TokenizerError):
        named = (
            find_tokenizer(changes.config, changes.checkpoint) if saved and changes.config.tokenizer else None
        )
        return named is not None and named.fingerprint != saved
    return False


def _refuse(changes: Changes, reasons: Sequence[str]) -> NoReturn:
    raise TrainError(
        f"cannot resume from {changes.checkpoint.path}: {joined(reasons)}. Restore that, or "
        f"{changes.config.new_run_advice}."
    )


def _gains_momentum(config: RunConfig, checkpoint: Checkpoint) -> bool:
    """Returns whether Adafactor now needs a running mean that the checkpoint does not have."""
    optimizer = config.optimizer
    return (
        isinstance(optimizer, AdafactorConfig)
        and optimizer.beta1 > 0 == checkpoint.config["optimizer"]["beta1"]
    )


def _other_shapes(blueprint: Blueprint, checkpoint: Checkpoint) -> list[str]:
    """Returns a clause for each weight whose shape differs from the checkpoint's."""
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
    """Raises if `init_from` names another model than the run began with. It may be left out, or no longer exist."""
    before, now = checkpoint.config["init_from"], config.init_from
    if now and not (before and Path(before).expanduser().resolve() == Path(now).expanduser().resolve()):
        raise TrainError(
            f"cannot resume from {checkpoint.path}: its run started from {before or 'random weights'}, so the weights "
            f"of {now} (`init_from`) would never be read. Leave that setting out to resume, or {config.new_run_advice}."
        )
