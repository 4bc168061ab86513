"""Keeps a sweep's members alike where a default has changed since the first of them were trained."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from megalith.train.checkpoint.resolved_config import find_config
from megalith.train.config.fields import flatten
from megalith.train.dialects.settings import Settings
from megalith.train.errors import TrainError
from megalith.train.tools.sweeps.combinations import Member
from megalith.train.tools.sweeps.record import read_outcomes

# What release c52f3ea gave these fields, in runs that get another value now.
FORMER_DEFAULTS = {
    "schedule.kind": "constant",
    "schedule.warmup_fraction": None,
    "batch.shared": False,
    "lora.embeddings": False,
    "data.validation.max_new_tokens": 128,
    "data.test.max_new_tokens": 128,
}


def kept_defaults(
    folder: Path, members: Sequence[Member], as_new: Mapping[str, Settings]
) -> dict[str, dict[str, Any]]:
    """Returns, for each member, the former defaults that it takes because the members in the folder have them.

    `as_new` has each member's settings as a new run would read them. It raises if the members in the folder disagree.
    """
    changed = {name: _changed_defaults(settings) for name, settings in as_new.items()}
    stored = {name: values for name in as_new if (values := stored_settings(folder / name))}
    if not stored:  # The command may list only new values of the same keys.
        keys = members[0].choices.keys()
        names = [name for name, outcome in read_outcomes(folder).items() if outcome.choices.keys() == keys]
        stored = {name: values for name in names if (values := stored_settings(folder / name))}
    kept, problems = set(), []
    for field, former in FORMER_DEFAULTS.items():
        section = field.rpartition(".")[0]
        had = {
            name: values.get(
                field, former
            )  # A field that is absent from its section is from a later release.
            for name, values in stored.items()
            if field in changed.get(name, changed[members[0].name])
            and any(f.startswith(f"{section}.") for f in values)
        }
        old, new = ([name for name in had if (had[name] == former) is is_old] for is_old in (True, False))
        if old and new:
            problems.append(
                f"the members in {folder} differ in `{field}`, which is not swept: {old[0]} has {former}, and "
                f"{new[0]} has {had[new[0]]}. Set it, and delete the folders of the members that have another value."
            )
        elif old:
            kept.add(field)
    if problems:
        raise TrainError(*problems).spelled(as_new[members[0].name].spellings)
    return {
        name: {field: FORMER_DEFAULTS[field] for field in changed[name] if field in kept} for name in changed
    }


def _changed_defaults(settings: Settings) -> list[str]:
    values = flatten(settings.config.model_dump(mode="json"))
    return [
        field
        for field, former in FORMER_DEFAULTS.items()
        if field not in settings.given and values.get(field, former) != former
    ]


def stored_settings(run_dir: Path) -> dict[str, Any]:
    """Returns the dotted fields of a member's resolved config, or none if it has no readable one."""
    with suppress(OSError, AttributeError, yaml.YAMLError):
        return flatten(yaml.safe_load(find_config(run_dir).read_bytes()))
    return {}
