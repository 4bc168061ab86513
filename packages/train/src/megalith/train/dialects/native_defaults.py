"""Fills in the settings that a short native command leaves out, from the defaults of its task and of LoRA."""

from collections.abc import Mapping
from typing import Any

from megalith.train.config.data import data_class
from megalith.train.migrations.later_defaults import defaults_begun_without

# The fields of each group say the same thing in different ways. If the user sets one, none gets a default.
_ALTERNATIVES = (
    {"duration.steps", "duration.epochs", "duration.samples", "duration.tokens"},
    {"schedule.warmup", "schedule.warmup_fraction"},
    {"batch.global_size", "batch.accumulation"},
    {"validation.every", "validation.every_epochs"},
)


def with_defaults(values: Mapping[str, Any], resumed: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Returns the values, and a default for each field that they leave open.

    `values` maps dotted native fields to values, and has those of any pretrained model. `resumed` has the fields of
    the checkpoint that the run resumes, if there is one.
    """
    given = {field for field, value in values.items() if value is not None}
    init_from = values.get("init_from") or resumed.get("init_from")  # A resume may leave it out.
    defaults = dict(data_class(values).defaults({**values, "init_from": init_from}))
    if any(field.startswith("lora.") for field in given):
        defaults |= data_class(values).lora_defaults
    if "batch.micro_size" in defaults and "batch.micro_size" not in given:
        defaults["batch.shared"] = (
            True  # The devices share the default batch, so more of them give the same result.
        )
    closed = given.union(*(group for group in _ALTERNATIVES if group & given))
    closed |= defaults_begun_without(resumed, given)
    return {field: value for field, value in defaults.items() if field not in closed} | dict(values)
