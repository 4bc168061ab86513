"""Upgrades native settings: a user's YAML file, a run's config.yaml, or the config in a checkpoint."""

import copy
import logging
from collections.abc import Collection, Mapping
from typing import Any

from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")

_CURRENT_VERSION = RunConfig.model_fields["version"].default

_FIRST_PAIR_DEFAULTS = {
    "max_source_length": 512,
    "max_target_length": 128,
    "add_bos": False,
    "add_eos": True,
    "pad_as_bos": False,
    "cut": "right",
    "metric.language": "en",
}
# A run's config.yaml has every field. These defaults of each version have changed since, and would now be read as
# the user's choice.
_OUTDATED_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {
        "checkpoint.mode": "min",
        "data.mmap": True,
        **{
            f"data.{part}.{name}": value
            for part in ("validation", "test")
            for name, value in _FIRST_PAIR_DEFAULTS.items()
        },
    },
    2: {f"data.{part}.max_new_tokens": 128 for part in ("validation", "test")},
}


def upgrade_settings(values: Mapping[str, Any], overridden: Collection[str] = ()) -> dict[str, Any]:
    """Returns dotted native fields in the current version. Raises if they are in a later one.

    The fields in `overridden` come from the command line, and so are kept as they are.
    """
    version = values.get("version", _CURRENT_VERSION)
    if isinstance(version, int) and version > _CURRENT_VERSION:
        raise TrainError(f"these settings are in format version {version}; upgrade Megalith to read them")
    if values.get("hardware.attention") == "flex":
        if not is_written_by_run(values):
            logger.warning("`hardware.attention` is read as auto, since a Triton kernel has replaced flex.")
        values = {field: value for field, value in values.items() if field != "hardware.attention"}
    if version not in (1, 2):
        return dict(values)
    outdated = _OUTDATED_DEFAULTS[version] if is_written_by_run(values) else {}
    kept = {
        field: value
        for field, value in values.items()
        if field in overridden or field not in outdated or outdated[field] != value
    }
    if is_written_by_run(values) and values.get("data.kind") == "classification":
        kept.setdefault("data.validation_share", 0.0)  # Those releases trained on every row.
    return kept | {"version": _CURRENT_VERSION}


def upgrade_resolved_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's whole config, as nested plain data, in the current version.

    A field that was added since, or whose default has changed, is absent from the result unless it must keep a value.
    """
    config, before = copy.deepcopy(dict(stored)), flatten(stored)
    after = upgrade_settings(before)
    for field in before.keys() - after.keys():
        *sections, name = field.split(".")
        section = config
        for key in sections:
            section = section[key]
        del section[name]
    if "data.validation_share" in after.keys() - before.keys():
        config["data"]["validation_share"] = after["data.validation_share"]
    if config["version"] == 1:  # It had one optimizer, and no callbacks.
        config["optimizer"].setdefault("kind", "adamw")
        config.setdefault("callbacks", [])
    return config | {"version": _CURRENT_VERSION}


def is_written_by_run(values: Mapping[str, Any]) -> bool:
    """Returns whether these dotted fields are a run's whole config, which has some that users hardly ever set."""
    return "checkpoint.nemo_name" in values and "log.profile_ranks" in values
