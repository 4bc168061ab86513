"""What a short command leaves out."""

from collections.abc import Mapping
from typing import Any

from megalith.train.config import lora
from megalith.train.config.fields import native_fields
from megalith.train.tasks.chat import settings as chat
from megalith.train.tasks.labelled import settings as labelled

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


def with_defaults(values: Mapping[str, Any], resumed: Mapping[str, Any] = {}) -> dict[str, Any]:
    """`values` maps dotted native fields to values, and has those of any pretrained model.

    `resumed` has the fields of the checkpoint that the run goes on from, if there is one.
    """
    kind, given = (
        str(values.get("data.kind")),
        {field for field, value in values.items() if value is not None},
    )
    defaults = _BY_KIND.get(kind, {})
    if (
        (values.get("init_from") or resumed.get("init_from"))  # A resume may leave it out.
        and any(field in given for field in ("data.prefixes", "data.train.files", "data.train.sources"))
        and kind in ("None", "indexed", "pairs")
    ):
        defaults = _CONTINUED | _unless_begun_without(_CONTINUED_SCHEDULE, resumed)
        if "data.prefixes" in given:
            usual = _LONGEST_SAMPLE.get(str(values.get("model.family")), 512)
            defaults["data.seq_length"] = min(usual, values.get("model.max_positions") or usual)
    if any(field.startswith("lora.") for field in given):
        defaults = defaults | lora.DEFAULTS
    taken = given.union(*(group for group in _ALTERNATIVES if group & given))
    filled = {field: value for field, value in defaults.items() if field not in taken}
    if "batch.micro_size" in filled:
        # So that more devices give the same result.
        filled |= _unless_begun_without(
            {"batch.shared": True}, resumed if "batch.accumulation" in given else {}
        )
    return filled | dict(values)


def _unless_begun_without(defaults: Mapping[str, Any], resumed: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier releases left these defaults out of some runs, which must go on as they began."""
    return {
        field: value
        for field, value in defaults.items()
        if not resumed or resumed.get(field) not in (None, native_fields()[field].default)
    }
