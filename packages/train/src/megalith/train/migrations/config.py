"""Brings settings that an earlier release wrote up to this format."""

from collections.abc import Collection, Mapping
from typing import Any

from megalith.train.errors import TrainError

VERSION = 3

_FRAMING = {
    "max_source_length": 512,
    "max_target_length": 128,
    "add_bos": False,
    "add_eos": True,
    "pad_as_bos": False,
    "cut": "right",
    "metric.language": "en",
}
# Version 1 wrote these into every run's config.yaml, where they now would read as the user's choice.
_FIRST_DEFAULTS = {
    "checkpoint.mode": "min",
    "data.mmap": True,
    **{f"data.{part}.{name}": value for part in ("validation", "test") for name, value in _FRAMING.items()},
}
# Version 2 wrote this limit, which cut a chat's decoded answers short, into every run's config.yaml.
_SECOND_DEFAULTS = {f"data.{part}.max_new_tokens": 128 for part in ("validation", "test")}


def is_first_resolved(values: Mapping[str, Any]) -> bool:
    """Whether version 1 wrote these dotted fields, all of them, for a run."""
    return values.get("version") == 1 and _is_resolved(values)


def _is_resolved(values: Mapping[str, Any]) -> bool:
    return "checkpoint.nemo_name" in values and "log.profile_ranks" in values


def upgrade(values: Mapping[str, Any], overridden: Collection[str] = ()) -> dict[str, Any]:
    """`values` maps dotted native fields to values. Those in `overridden` came from the command line."""
    version = values.get("version", VERSION)
    if isinstance(version, int) and version > VERSION:
        raise TrainError(f"these settings are in format version {version}; upgrade Megalith to read them")
    is_earlier = version in (1, 2)
    stale = (
        (_FIRST_DEFAULTS if version == 1 else _SECOND_DEFAULTS) if is_earlier and _is_resolved(values) else {}
    )
    kept = {k: v for k, v in values.items() if k in overridden or k not in stale or stale[k] != v}
    return kept | ({"version": VERSION} if is_earlier else {})
