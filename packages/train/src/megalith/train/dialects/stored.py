"""What settings take from the model that they start from, and from the checkpoint that they resume."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalith.models import BertConfig
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.checkpoint.run_folder import checkpoint_to_resume
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError

# The first release read some foreign keys otherwise, for these fields.
_CORRECTED = (
    "moe",
    "activation",
    "gated",
    "norm",
    "num_kv_heads",
    "ffn_dropout",
    "scale_attention",
    "scale_by_layer",
    "positions",
    "max_positions",
    "vocab_size",
)
_EXAMPLES = {"pairs": "google-t5/t5-small", "chat": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_SCHEDULE = ("schedule.", "optimizer.lr")


def with_pretrained_model(values: dict[str, Any]) -> dict[str, Any]:
    source = values.get("init_from")
    if (source is not None or "model.num_layers" not in values) and (resumed := _resumed_model(values)):
        return resumed | values
    if source is None:
        if (
            ("data.train.sources" in values or "data.train.files" in values)
            and ":" not in str(values.get("data.kind"))
            and "model.num_layers" not in values
        ):
            example = _EXAMPLES.get(str(values.get("data.kind", "pairs")), "google-bert/bert-base-uncased")
            raise TrainError(f"there is no model to fine-tune: set `init_from`, for example to {example}.")
        return values
    hparams = values.get("init_hparams")
    model = Pretrained(str(source), None if hparams is None else str(hparams))
    pretrained = model.config()
    if model.is_padded() and any(key.startswith("tokenizer.") and values[key] for key in values):
        # The run's tokenizer will tell where the padding starts.
        pretrained = pretrained.model_copy(update={"vocab_size": None})
    if values.get("model.family", pretrained.family) != pretrained.family:
        raise TrainError(
            f"`init_from` names a {pretrained.family} model, but this run trains a {values['model.family']}."
        )
    if "data.train.files" in values and "data.kind" not in values and pretrained.family != "t5":
        kinds = (
            "classification, tagging or spans" if pretrained.family == "bert" else "chat or classification"
        )
        raise TrainError(f"say what the {pretrained.family} is to learn: set `data.kind` to {kinds}.")
    own = pretrained.model_dump()
    predicts_tokens = values.get("data.kind", "indexed") in ("indexed", "hdf5", "chat")
    if isinstance(pretrained, BertConfig):  # A pooler that the run has no head for is carried to its export.
        has_head = not predicts_tokens or values.get(
            "model.sentence_head_layers", own["sentence_head_layers"]
        )
        own["pooler"] = bool(pretrained.pooler_name) and not has_head
    if predicts_tokens:
        own |= {"head": None} if own.get("head") else {}
        own |= {"token_head_layers": 1} if own.get("token_head_layers") == 0 else {}
    return {**flatten(own, "model."), **values}


def resumed_checkpoint(values: Mapping[str, Any]) -> Checkpoint | None:
    """What is wrong with the folder is reported later."""
    folder = Path(str(values.get("run_dir", RunConfig.model_fields["run_dir"].default)))
    resume, wanted = values.get("checkpoint.resume", "auto"), values.get("checkpoint.resume_from")
    with suppress(TrainError, OSError, ValueError):
        return checkpoint_to_resume(folder, resume, wanted and str(wanted))
    return None


def _resumed_model(values: Mapping[str, Any]) -> dict[str, Any] | None:
    if (checkpoint := resumed_checkpoint(values)) and checkpoint.config["model"]:
        model = flatten(checkpoint.config["model"], "model.") | checkpoint.pretrained_settings
        return model if values.get("model.family") in (None, model["model.family"]) else None
    return None


def began_in_first_release(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and (
        checkpoint.config["version"] == 1 or checkpoint.progress.began_in_first_release
    )


def as_first_read(values: Mapping[str, Any], checkpoint: Checkpoint, own: Collection[str]) -> dict[str, Any]:
    """Foreign settings, with the model that the first release made of them. `own` fields were set natively."""

    def is_kept(field: str) -> bool:
        is_free = field == "model.moe.balance_weight" and checkpoint.config["model"].get("moe")
        return (
            field.startswith("model.")
            and field.split(".")[1] in _CORRECTED
            and field not in own
            and not is_free
        )

    saved = flatten(checkpoint.config["model"], "model.")
    return {f: value for f, value in values.items() if not is_kept(f)} | {
        f: saved[f] for f in filter(is_kept, saved)
    }


def with_saved_schedule(values: Mapping[str, Any]) -> dict[str, Any]:
    checkpoint = resumed_checkpoint(values) if values.get("checkpoint.load_schedule") is True else None
    saved = flatten(checkpoint.config) if checkpoint else {}
    kept = {field: value for field, value in saved.items() if field.startswith(_SCHEDULE)}
    if kept and not kept["schedule.length"]:  # It ended with the run, which may now be longer.
        kept["schedule.length"] = saved[f"duration.{kept['schedule.unit']}"]
    return {**values, **kept}
