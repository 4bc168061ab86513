"""Loads the settings of a sweep's members, each with a run folder and output files of its own."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from megalith.train.checkpoint.run_folder import find_config
from megalith.train.config.fields import flatten
from megalith.train.config.run import OUTPUT_FILES, RunConfig
from megalith.train.dialects.settings import Settings, load_settings_with
from megalith.train.errors import TrainError
from megalith.train.migrations.sweeps import inherited_defaults
from megalith.train.tools.sweeps.combinations import Member
from megalith.train.tools.sweeps.record import read_outcomes

logger = logging.getLogger("megalith.train")

# These may lie outside the run folder, so each member adds its name to them.


def load_members(members: Sequence[Member]) -> tuple[Path, dict[str, Settings]]:
    """Returns the sweep's folder, and each member's settings by its name.

    All are loaded first, so that a mistake in the last value is reported before the first member has trained.
    """
    folder, as_new, loaded = None, {}, {}
    for member in members:
        try:
            # The sweep's folder may hold a run of its own, whose model is not the members'.
            as_new[member.name] = load_settings_with(member.words, {"checkpoint.resume": "never"})
            shared = as_new[member.name].config
            folder = folder or Path(shared.run_dir)
            loaded[member.name] = load_settings_with(member.words, _own_paths(shared, folder, member.name))
        except TrainError as error:
            raise TrainError(
                *(p._replace(text=f"with {member.name}, {p.text}") for p in error.problems)
            ) from None
    assert folder is not None
    if any(settings.config.checkpoint.resume != "never" for settings in loaded.values()):
        loaded |= _load_like_existing_members(folder, members, as_new)
    return folder, loaded


def _load_like_existing_members(
    folder: Path, members: Sequence[Member], as_new: dict[str, Settings]
) -> dict[str, Settings]:
    """Returns the settings of the members that must take other defaults, to match those already in the folder."""
    first = as_new[members[0].name]
    configs = {name: (settings.config, settings.given) for name, settings in as_new.items()}
    stored = _existing_members(folder, members)
    try:
        inherited = inherited_defaults(folder, configs, stored)
    except TrainError as error:
        raise error.spelled(first.spellings) from None
    loaded = {}
    for member in members:
        if inherited[member.name]:
            paths = _own_paths(as_new[member.name].config, folder, member.name)
            loaded[member.name] = load_settings_with(member.words, paths | inherited[member.name])
    if taken := dict.fromkeys(f"`{f}` is {value}" for own in inherited.values() for f, value in own.items()):
        logger.info(first.respell(f"As in the members that {folder} already has, {', '.join(taken)}."))
    return loaded


def _existing_members(folder: Path, members: Sequence[Member]) -> dict[str, dict[str, Any]]:
    """Returns the stored settings of these members or, if none has run yet, of others that sweep the same keys."""
    if stored := {one.name: values for one in members if (values := stored_settings(folder / one.name))}:
        return stored
    keys = members[0].choices.keys()
    names = [name for name, outcome in read_outcomes(folder).items() if outcome.choices.keys() == keys]
    return {name: values for name in names if (values := stored_settings(folder / name))}


def stored_settings(run_dir: Path) -> dict[str, Any]:
    """Returns the dotted fields of a member's resolved config, or none if it has no readable one."""
    with suppress(OSError, AttributeError, yaml.YAMLError):
        return flatten(yaml.safe_load(find_config(run_dir).read_bytes()))
    return {}


def _own_paths(config: RunConfig, folder: Path, name: str) -> dict[str, str]:
    """Returns the fields that keep one member's outputs apart from the others'."""
    values = flatten(config.model_dump())
    shared = {field: Path(values[field]) for field in OUTPUT_FILES if values.get(field)}
    own = {field: str(path.with_name(f"{path.stem}-{name}{path.suffix}")) for field, path in shared.items()}
    if config.checkpoint.mirror:
        own["checkpoint.mirror"] = f"{config.checkpoint.mirror.rstrip('/')}/{name}"
    if config.log.wandb:
        own["log.wandb_name"] = f"{config.log.wandb_name or folder.name}/{name}"
    return own | {"run_dir": str(folder / name)}
