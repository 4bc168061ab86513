"""Completes settings from the model that they start from, and from the checkpoint that they resume.

The functions take and return dotted native fields, before those are validated.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalith.models import BertConfig, ModelConfig
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.checkpoint.run_folder import checkpoint_to_resume
from megalith.train.config.data import DATA_CLASSES, data_class
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError

_SCHEDULE = ("schedule.", "optimizer.lr")


def resumed_checkpoint(values: Mapping[str, Any]) -> Checkpoint | None:
    """Returns the checkpoint that these settings resume, if any. A problem with the folder is reported later."""
    folder = Path(str(values.get("run_dir", RunConfig.model_fields["run_dir"].default)))
    resume, resume_from = values.get("checkpoint.resume", "auto"), values.get("checkpoint.resume_from")
    with suppress(TrainError, OSError, ValueError):
        return checkpoint_to_resume(folder, resume, resume_from and str(resume_from))
    return None


def with_model(values: dict[str, Any], resumed: Checkpoint | None) -> dict[str, Any]:
    """Adds the model fields that the settings leave out: those of the resumed checkpoint, or else of `init_from`."""
    source, has_own_model = values.get("init_from"), "model.num_layers" in values
    for_task = dict(data_class(values).model_defaults)
    if resumed and resumed.config["model"] and (source is not None or not has_own_model):
        model = flatten(resumed.config["model"], "model.") | resumed.pretrained_settings
        if values.get("model.family") in (None, model["model.family"]):
            return model | for_task | values
    if source is not None:
        pretrained = _pretrained_config(values)
        _check_pretrained_suits(pretrained, values)
        return flatten(_with_heads_for_task(pretrained, values), "model.") | for_task | values
    has_files = "data.train.sources" in values or "data.train.files" in values
    if has_files and not has_own_model and ":" not in str(values.get("data.kind")):
        example = data_class(values).example_model
        raise TrainError(f"there is no model to fine-tune: set `init_from`, for example to {example}.")
    return values


def _pretrained_config(values: Mapping[str, Any]) -> ModelConfig:
    """Returns the config of the model that `init_from` names."""
    hparams = values.get("init_hparams")
    model = Pretrained(str(values["init_from"]), None if hparams is None else str(hparams))
    config = model.config()
    if model.is_padded() and any(key.startswith("tokenizer.") and values[key] for key in values):
        # The run's tokenizer will tell where the padding starts.
        return config.model_copy(update={"vocab_size": None})
    return config


def _check_pretrained_suits(pretrained: ModelConfig, values: Mapping[str, Any]) -> None:
    """Raises if the settings are for another model family, or do not say which task this family is to learn."""
    family = pretrained.family
    if values.get("model.family", family) != family:
        raise TrainError(
            f"`init_from` names a {family} model, but this run trains a {values['model.family']}."
        )
    if (
        "data.train.files" in values
        and "data.kind" not in values
        and family not in data_class(values).families
    ):
        *others, last = (
            kind
            for kind, settings in DATA_CLASSES.items()
            if "train" in settings.model_fields and family in settings.families
        )
        kinds = f"{', '.join(others)} or {last}" if others else last
        raise TrainError(f"say what the {family} is to learn: set `data.kind` to {kinds}.")


def _with_heads_for_task(pretrained: ModelConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the pretrained model's fields, with the heads that the run's task trains."""
    fields, predicts_tokens = pretrained.model_dump(), data_class(values).predicts_tokens
    if isinstance(pretrained, BertConfig):  # A pooler that no head of the run uses is carried to its export.
        has_sentence_head = values.get("model.sentence_head_layers", fields["sentence_head_layers"])
        fields["pooler"] = bool(pretrained.pooler_name) and predicts_tokens and not has_sentence_head
    if predicts_tokens and fields.get("head"):
        fields["head"] = None
    if predicts_tokens and fields.get("token_head_layers") == 0:
        fields["token_head_layers"] = 1
    return fields


def with_pinned_model_fields(
    values: Mapping[str, Any], resumed: Checkpoint, set_natively: Collection[str]
) -> dict[str, Any]:
    """Replaces translated model fields by those that the checkpoint pins, unless they were set natively."""
    saved, has_experts = flatten(resumed.config["model"], "model."), resumed.config["model"].get("moe")

    def is_pinned(field: str) -> bool:
        """Returns whether a model field keeps the checkpoint's value in place of the translated one."""
        # The weight of the balancing loss may change on any resume.
        if field in set_natively or (field == "model.moe.balance_weight" and has_experts):
            return False
        return field.startswith("model.") and field.split(".")[1] in resumed.progress.pinned_model_fields

    free = {field: value for field, value in values.items() if not is_pinned(field)}
    return free | {field: value for field, value in saved.items() if is_pinned(field)}


def with_saved_schedule(values: Mapping[str, Any], resumed: Checkpoint | None) -> dict[str, Any]:
    """Replaces the schedule and the peak rate by the checkpoint's, if `checkpoint.load_schedule` is set."""
    if resumed is None or values.get("checkpoint.load_schedule") is not True:
        return dict(values)
    saved = flatten(resumed.config)
    kept = {field: value for field, value in saved.items() if field.startswith(_SCHEDULE)}
    if not kept["schedule.length"]:  # It ended with the run, which may now be longer.
        kept["schedule.length"] = saved[f"duration.{kept['schedule.unit']}"]
    return {**values, **kept}
