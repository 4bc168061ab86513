"""Turns a command line in any dialect into one `RunConfig`."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megalith.indexed_data import check_no_credentials
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.config.fields import flatten, native_fields
from megalith.train.config.run import RunConfig
from megalith.train.config.scoring import MetricConfig
from megalith.train.dialects import stored
from megalith.train.dialects.command_line import NATIVE_PREFIX, CommandLine, read_command_line
from megalith.train.dialects.limits import check_counts
from megalith.train.dialects.megatron.command import program_problems
from megalith.train.dialects.native import validate
from megalith.train.dialects.native_defaults import with_defaults
from megalith.train.dialects.option import UNSET, Dialect, Translation
from megalith.train.errors import Problem, TrainError, raise_all
from megalith.train.migrations.config import upgrade_settings

_OUTPUTS = (
    *("run_dir", "log.file", "log.tensorboard_dir"),
    *("data.validation.predictions_prefix", "data.test.predictions_prefix"),
)
_DATA_PATHS = ("data.prefixes", "data.path", ".files", ".sources", ".targets")

Arguments = str | Path | Sequence[str | Path]
"""The words of a command line, or just a YAML file."""


@dataclass(frozen=True)
class Settings:
    """Holds a run's config, and how its user spells the fields."""

    config: RunConfig
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The user's key for each native field; empty in the native dialect."""
    without_effect: Mapping[str, str] = field(default_factory=dict)
    """The keys that were given and change nothing here, each with the reason."""
    read_as: str | None = None
    """The foreign program that the settings are taken to be for."""
    notes: Sequence[str] = ()
    """What the user should know of how the settings were read."""
    given: frozenset[str] = frozenset()
    """The native fields that were set, and not left to Megalith's defaults."""

    def respell(self, message: str) -> str:
        """Returns the message with each native field in backticks written as the user spells it."""
        return Problem.of(message).spelled(self.spellings).text


def load_settings(arguments: Arguments) -> Settings:
    """Reads a native or NeMo YAML file followed by key=value overrides, overrides alone, or Megatron's flags.

    It imports no plug-in.
    """
    return _load(arguments, needs_data=True)


def load_settings_with(arguments: Arguments, values: Mapping[str, Any]) -> Settings:
    """Does what `load_settings` does, with these native fields in place of any that the arguments give."""
    return _load(arguments, needs_data=True, values=values)


def load_settings_without_data(arguments: Arguments) -> Settings:
    """Loads settings to estimate a run's size: the paths of its data and its tokenizer may be unset."""
    return _load(arguments, needs_data=False)


def _load(arguments: Arguments, needs_data: bool, values: Mapping[str, Any] = {}) -> Settings:
    """Reads a command line, translates it from its dialect, and returns the validated settings.

    `values` are native settings that override it. Without `needs_data`, placeholders stand in for missing data.
    """
    words = [str(argument) for argument in ([arguments] if isinstance(arguments, str | Path) else arguments)]
    check_no_credentials(" ".join(words))
    line = read_command_line(words)
    check_no_credentials(repr([line.given, values]))
    dialect = line.dialect
    given = _without_unused_placeholders(line.given) | {
        NATIVE_PREFIX + name: value for name, value in values.items()
    }
    if not needs_data:
        given = _with_placeholders(dialect, given)
    translation = _translate(dialect, given) if dialect else _take_native(given)
    try:
        native, resumed = _checked_fields(line, given, translation)
        config = _build_config(line, native, resumed)
        if dialect and not line.overridden & {"checkpoint.mode", translation.spellings["checkpoint.mode"]}:
            _check_mode(config)
    except TrainError as error:
        raise error.spelled(translation.spellings) from None
    version = f", as of version {dialect.version(given)}" if dialect and dialect.version else ""
    read_as = dialect.title + version if dialect else None
    return Settings(
        config,
        translation.spellings,
        translation.without_effect,
        read_as,
        translation.notes,
        frozenset(native),
    )


def _checked_fields(
    line: CommandLine, given: Mapping[str, Any], translation: Translation
) -> tuple[dict[str, Any], Checkpoint | None]:
    """Returns the native fields that the user has set, and the checkpoint that they resume.

    It raises every problem that reading and translating them has found.
    """
    native = _with_home(upgrade_settings(translation.values, line.overridden))
    resumed, problems = stored.resumed_checkpoint(native), list(line.problems)
    if line.dialect and resumed and resumed.progress.pinned_model_fields:
        set_natively = {key.removeprefix(NATIVE_PREFIX) for key in given if key.startswith(NATIVE_PREFIX)}
        native = stored.with_pinned_model_fields(native, resumed, set_natively)
    elif line.is_program_assumed:
        prefixes = native.get("data.prefixes")
        problems += program_problems(given, prefixes if isinstance(prefixes, list) else [])
    if problems or translation.problems:
        raise_all([*problems, *translation.problems, *_bad_values(native)])
    return native, resumed


def _build_config(line: CommandLine, native: dict[str, Any], resumed: Checkpoint | None) -> RunConfig:
    """Adds the stored model's fields and the defaults to those that the user has set, and validates them."""
    complete = stored.with_model(stored.with_saved_schedule(native, resumed), resumed)
    if line.dialect:
        config = validate({**complete, **line.dialect.for_model(complete)})
    else:
        config = validate(with_defaults(complete, flatten(resumed.config) if resumed else {}))
    check_counts(config)
    if config.plugins and config.plugin_path is None:
        return config.model_copy(update={"plugin_path": str(line.folder.resolve())})
    return config


def _with_home(values: dict[str, Any]) -> dict[str, Any]:
    """Expands a leading ~ in the paths of outputs, unless a folder named ~ already has that path."""
    outputs = {field: Path(values[field]) for field in _OUTPUTS if str(values.get(field)).startswith("~/")}
    return values | {
        f: str(path.absolute() if os.path.exists(path) else path.expanduser())  # noqa: PTH110  Never raises.
        for f, path in outputs.items()
    }


def _check_mode(config: RunConfig) -> None:
    """Raises if `checkpoint.mode` opposes the metric. Every NeMo file has a mode, which may be another metric's."""
    checkpoint, natural = config.checkpoint, _natural_mode(config)
    if checkpoint.enabled and natural and checkpoint.mode not in ("auto", natural):
        raise TrainError(
            f"`checkpoint.mode` is {checkpoint.mode}, which would keep the checkpoints with the worst "
            f"{checkpoint.monitor}; add `checkpoint.mode`={natural} to the command."
        )


def _natural_mode(config: RunConfig) -> str | None:
    """Returns min if the monitored value is a loss, max if it is a score, and None if that cannot be told."""
    monitor, data = config.checkpoint.monitor, config.data
    if monitor == "step":
        return "max"
    if re.fullmatch(r"(val_)?loss|validation_loss(_.*)?", monitor):
        return "min"
    metric = getattr(getattr(data, "validation", None), "metric", None)
    if monitor.startswith("validation_") and isinstance(metric, MetricConfig):
        from megalith.eval import EvalError, Scorer

        with suppress(EvalError):
            return "max" if Scorer(metric.name).higher_is_better else "min"
    return None


def _bad_values(values: Mapping[str, Any]) -> list[Problem]:
    """Returns those problems of incomplete settings that remain whatever fills their gaps."""
    try:
        validate({field: value for field, value in values.items() if value != UNSET})
    except TrainError as error:
        return [problem for problem in error.problems if problem.is_certain]
    return []


def _without_unused_placeholders(given: Mapping[str, Any]) -> dict[str, Any]:
    """Drops an unset `files` if `sources` is given in its place, and the other way round."""
    instead = {"files": "sources", "sources": "files", "targets": "files"}

    def is_replaced(key: str) -> bool:
        section, _, name = key.rpartition(".")
        return given[key] == UNSET and given.get(f"{section}.{instead.get(name)}", UNSET) != UNSET

    return {key: value for key, value in given.items() if not is_replaced(key)}


def _with_placeholders(dialect: Dialect | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Fills the unset paths of the data with a dummy path, and drops an unset tokenizer."""
    filled = dict(given)
    for key in (key for key, value in given.items() if value == UNSET):
        row = dialect.find(key) if dialect else None
        fields = row.fields if row else (key,)
        if any(field.endswith(_DATA_PATHS) for field in fields):
            filled[key] = os.devnull
        elif key == "tokenizer.source":
            del filled[key]
    return filled


def _take_native(given: Mapping[str, Any]) -> Translation:
    """Takes native settings as they are. A key with the prefix `megalith.` wins over the same key without."""
    plain_first = sorted(given, key=lambda key: key.startswith(NATIVE_PREFIX))
    values = {key.removeprefix(NATIVE_PREFIX): given[key] for key in plain_first}
    unset = [
        f"{key} is still {UNSET}: add {key}=VALUE to the command." for key in values if values[key] == UNSET
    ]
    return Translation(values, problems=unset)


def _translate(dialect: Dialect, given: Mapping[str, Any]) -> Translation:
    """Translates a foreign dialect's keys, and then applies the native fields that are set as `megalith.<field>`."""
    translation = dialect.translate({key: given[key] for key in given if not key.startswith(NATIVE_PREFIX)})
    native = {key.removeprefix(NATIVE_PREFIX): given[key] for key in given if key.startswith(NATIVE_PREFIX)}
    if "tokenizer.source" in native:  # It replaces whichever tokenizer the foreign settings describe.
        translation.values = {k: v for k, v in translation.values.items() if not k.startswith("tokenizer.")}
    kind = str(native.get("optimizer.kind"))
    if ":" in kind or kind == "adafactor":  # Upstream's defaults for AdamW do not apply to these.
        for path in (
            "optimizer.beta1",
            "optimizer.beta2",
            "optimizer.epsilon",
            "optimizer.weight_decay",
            "optimizer.decay_all",
        ):
            if translation.values.get(path) == dialect.defaults.get(path):
                translation.values.pop(path, None)
    translation.values.update(native)
    for path in native_fields():
        if path in native or path not in translation.spellings:
            translation.spellings[path] = NATIVE_PREFIX + path
    return translation
