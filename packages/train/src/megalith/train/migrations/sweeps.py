"""Lets a sweep that c52f3ea began go on: its members are recognised, and new ones get the defaults that they had."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.errors import raise_all
from megalith.train.migrations.config import upgrade_settings

Fields = Mapping[str, Any]

# What c52f3ea gave these fields, in runs that get another value now.
_FORMER_DEFAULTS = {
    "schedule.kind": "constant",
    "schedule.warmup_fraction": None,
    "batch.shared": False,
    "lora.embeddings": False,
    "data.validation.max_new_tokens": 128,
    "data.test.max_new_tokens": 128,
    "data.validation_share": 0.0,
}
# These defaults were fixed in c52f3ea. Now they are left open until the run's devices are known.
_FORMERLY_FIXED = {
    ("hardware.cuda_graphs", None): False,
    ("precision.half_weights", None): False,
    ("optimizer.iteration_dtype", "auto"): "fp32",
}
_LEFT_OUT_OF_DIGEST = ("checkpoint.resume", "duration.pause_every", "duration.pause_after_minutes")


def inherited_defaults(
    folder: Path, members: Mapping[str, tuple[RunConfig, Collection[str]]], stored: Mapping[str, Fields]
) -> dict[str, dict[str, Any]]:
    """Returns, for each member, the fields that must differ from today's defaults to match those in the folder.

    `members` has each member's config as a new run would read it, and the fields that the user set. `stored` has the
    config.yaml of each member in the folder, as dotted fields. Raises if those disagree among themselves.
    """
    changed = {name: _fields_with_new_default(*member) for name, member in members.items()}
    of_any_member = next(iter(changed.values()))
    inherited, problems = set(), []
    for field, former in _FORMER_DEFAULTS.items():
        section = field.rpartition(".")[0]
        # A stored section that lacks the field was written before the field existed.
        had = {
            name: values.get(field, former)
            for name, values in stored.items()
            if field in changed.get(name, of_any_member) and any(f.startswith(f"{section}.") for f in values)
        }
        old = [name for name in had if had[name] == former]
        new = [name for name in had if had[name] != former]
        if old and new:
            problems.append(
                f"the members in {folder} differ in `{field}`, which is not swept: {old[0]} has {former}, and "
                f"{new[0]} has {had[new[0]]}. Set it, and delete the folders of the members that have another value."
            )
        elif old:
            inherited.add(field)
    raise_all(problems)
    return {
        name: {field: _FORMER_DEFAULTS[field] for field in fields if field in inherited}
        for name, fields in changed.items()
    }


def _fields_with_new_default(config: RunConfig, given: Collection[str]) -> list[str]:
    """Returns the fields that the user left out, and whose default has changed since that release."""
    values = flatten(config.model_dump(mode="json"))
    return [
        field
        for field, former in _FORMER_DEFAULTS.items()
        if field not in given and values.get(field, former) != former
    ]


def matches_unupgraded_digest(digest: str, config: RunConfig, stored: Fields) -> bool:
    """Returns whether c52f3ea would have written this `settings_digest` for the settings that give `config` now.

    A digest cannot be upgraded without its settings, so sweep.json keeps it until the member is trained again. It
    covered every field of that release, in the order in which the member's config.yaml, `stored`, has them.
    """
    if stored.get("version") != 2:
        return False
    values, upgraded = flatten(config.model_dump(mode="json")), upgrade_settings(stored)
    values |= {field: old for (field, now), old in _FORMERLY_FIXED.items() if values.get(field, old) == now}
    chosen = flatten(config.model_dump(mode="json", exclude_defaults=True))
    given = {field for field, value in chosen.items() if (field, value) not in _FORMER_DEFAULTS.items()}
    as_then = {}
    for field, old in stored.items():
        if field not in given and (field not in upgraded or upgraded[field] != old):
            as_then[field] = old  # This is the format's version, or a default that has changed.
        elif key := _field_or_null_section(field, values):
            as_then[key] = values[key]
    if not given <= as_then.keys():
        return False  # The user has set a field that did not exist then.
    as_then["checkpoint.export_best"] = bool(config.checkpoint.export_best)
    covered = {field: value for field, value in as_then.items() if field not in _LEFT_OUT_OF_DIGEST}
    return digest == hashlib.blake2b(json.dumps(covered).encode(), digest_size=8).hexdigest()


def _field_or_null_section(field: str, values: Fields) -> str:
    """Returns the key under which `values` has a field. A section that the task fills in is still null there."""
    while field and field not in values:
        field = field.rpartition(".")[0]
    return field
