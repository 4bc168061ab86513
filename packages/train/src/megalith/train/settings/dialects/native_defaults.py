"""What a short command leaves out."""

from collections.abc import Mapping
from typing import Any

from megalith.train.settings import chat, labelled, lora

_BY_KIND = labelled.DEFAULTS | chat.DEFAULTS
# A field that is given stands for all of its group.
_ALTERNATIVES = (
    {"duration.steps", "duration.epochs", "duration.samples"},
    {"schedule.warmup", "schedule.warmup_fraction"},
    {"batch.global_size", "batch.accumulation"},
    {"validation.every", "validation.every_epochs"},
)
_CONTINUED = {"batch.micro_size": 4, "duration.epochs": 1, "optimizer.lr": 5e-5}
_CONTINUED_SCHEDULE = {"schedule.kind": "cosine", "schedule.warmup_fraction": 0.03}
_LONGEST_SAMPLE = {"bert": 512, "t5": 512, "gpt": 1024}


def with_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` maps dotted native fields to values, and has those of any pretrained model."""
    kind, given = (
        str(values.get("data.kind")),
        {field for field, value in values.items() if value is not None},
    )
    defaults = _BY_KIND.get(kind, {})
    if (
        values.get("init_from")
        and any(field in given for field in ("data.prefixes", "data.train.files", "data.train.sources"))
        and kind in ("None", "indexed", "pairs")
    ):
        # Only what is otherwise required, so that fuller settings keep their meaning.
        defaults = _CONTINUED | ({} if "optimizer.lr" in given else _CONTINUED_SCHEDULE)
        if "data.prefixes" in given:
            usual = _LONGEST_SAMPLE[values["model.family"]]
            defaults["data.seq_length"] = min(usual, values.get("model.max_positions") or usual)
    if any(field.startswith("lora.") for field in given):
        defaults = defaults | lora.DEFAULTS
    taken = given.union(*(group for group in _ALTERNATIVES if group & given))
    filled = {field: value for field, value in defaults.items() if field not in taken}
    if "batch.micro_size" in filled and "batch.accumulation" not in given:
        filled["batch.shared"] = True  # So that more devices give the same result.
    return filled | dict(values)
