"""The door: a command line in any dialect becomes one RunConfig."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megalith.train.config.fields import flatten, holds_text, native_fields
from megalith.train.config.run import RunConfig
from megalith.train.config.scoring import MetricConfig
from megalith.train.dialects import hydra, stored
from megalith.train.dialects.limits import check_counts
from megalith.train.dialects.megatron import command
from megalith.train.dialects.megatron.programs import PROGRAMS
from megalith.train.dialects.megatron.tasks import TASKS
from megalith.train.dialects.native import validate
from megalith.train.dialects.native_defaults import with_defaults
from megalith.train.dialects.nemo import hdf5, heads, pretraining, t5_pairs, tuning
from megalith.train.dialects.option import UNSET, Dialect, Translation
from megalith.train.dialects.yaml_file import read_overrides, read_yaml
from megalith.train.errors import Problem, TrainError, raise_all
from megalith.train.migrations.config import upgrade

DIALECTS = (
    pretraining.BERT,
    hdf5.HDF5,
    t5_pairs.T5,
    pretraining.GPT,
    pretraining.T5,
    t5_pairs.GLUE,
    tuning.GPT,
    heads.GLUE,
    heads.TEXT,
    heads.TOKENS,
    heads.ANSWERS,
    *PROGRAMS.values(),
    TASKS,
)

# The starts of keys that tell NeMo's files apart. The first match wins.
_SIGNS = (
    (heads.GLUE, "model.task_name"),
    (heads.TEXT, "model.classifier_head. model.dataset.num_classes"),
    (heads.TOKENS, "model.train_ds.labels_file model.dataset.pad_label"),
    (heads.ANSWERS, "model.dataset.doc_stride model.dataset.version_2_with_negative"),
    (hdf5.HDF5, "model.language_model. model.train_ds."),
    (t5_pairs.T5, "model.data.train_ds.src_file_name model.data.train_ds.tgt_file_name"),
    (t5_pairs.GLUE, "model.data.train_ds.task_name"),
    (tuning.GPT, "model.data.train_ds.file_names model.peft."),
    (pretraining.T5, "model.encoder. model.data.seq_length_dec"),
    (pretraining.BERT, "model.bert_binary_head model.data.masked_lm_prob"),
    (pretraining.GPT, "trainer. model.optim. model.data."),
)
_NATIVE = "megalith."
_OUTPUTS = (
    *("run_dir", "log.file", "log.tensorboard_dir"),
    *("data.validation.predictions_prefix", "data.test.predictions_prefix"),
)
_DATA_PATHS = ("data.prefixes", "data.path", ".files", ".sources", ".targets")

Arguments = str | Path | Sequence[str | Path]
"""The words of a command line, or just a YAML file."""


@dataclass(frozen=True)
class Settings:
    """A run's config, and how its user spells things."""

    config: RunConfig
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The user's key for each native field; empty in the native dialect."""
    without_effect: Mapping[str, str] = field(default_factory=dict)
    """The keys that were given and change nothing here, each with the reason."""
    read_as: str | None = None
    """The foreign program that the settings are taken to be for."""
    notes: Sequence[str] = ()
    """What the user should know of how they were read."""
    given: frozenset[str] = frozenset()
    """The native fields that were set, and not left to Megalith's defaults."""

    def respell(self, message: str) -> str:
        """Rewrites the native fields that a message has in backticks."""
        return Problem.of(message).spelled(self.spellings).text


def load_settings(arguments: Arguments) -> Settings:
    """Reads a native or NeMo YAML file followed by key=value overrides, overrides alone, or Megatron's flags.

    It imports no plug-in.
    """
    return _load(arguments, needs_data=True)


def load_settings_with(arguments: Arguments, values: Mapping[str, Any]) -> Settings:
    """These native fields take the place of any that the arguments give."""
    return _load(arguments, needs_data=True, values=values)


def load_settings_without_data(arguments: Arguments) -> Settings:
    """For sizing a run: the paths of its data may be unset, and a tokenizer that is unset is left out."""
    return _load(arguments, needs_data=False)


def _load(arguments: Arguments, needs_data: bool, values: Mapping[str, Any] = {}) -> Settings:
    words = [str(argument) for argument in ([arguments] if isinstance(arguments, str | Path) else arguments)]
    # torch.distributed.launch puts this first, whatever follows.
    if words and re.fullmatch(r"--local[-_]rank=\d+", words[0]):
        del words[0]
    if not words:
        raise TrainError("no settings: give a YAML file and key=value overrides, or Megatron's flags.")
    words = hydra.file_and_overrides(words) or words
    dialect: Dialect | None
    folder, problems, is_unnamed = Path(), list[str](), False
    is_script = words[0].endswith(".py") and not re.match(r"\+*[\w.]+=", words[0])
    if is_script or words[0].startswith("--"):
        family = command.named_program(words[0]) if is_script else None
        has_task = family is None and any(word.partition("=")[0] == "--task" for word in words)
        dialect, is_unnamed = TASKS if has_task else PROGRAMS[family or "gpt"], not (family or has_task)
        given, problems = _read_flags(words[is_script:], dialect)
    elif re.match(r"\+*[\w.]+=", words[0]) and not os.path.exists(words[0]):  # noqa: PTH110  Never raises.
        given, dialect = read_overrides(words, _is_text), None
    else:
        folder = Path(words[0]).parent
        given = read_yaml(Path(words[0]), words[1:], _is_text)
        dialect = _nemo_dialect(given)
    given = _without_unused_placeholders(given) | {_NATIVE + field: value for field, value in values.items()}
    if not needs_data:
        given = _with_placeholders(dialect, given)
    translation = _translate(dialect, given) if dialect else _take_native(given)
    overridden = {word.lstrip("+").removeprefix(_NATIVE).partition("=")[0] for word in words[1:]}
    try:
        translation.values = _with_home(upgrade(translation.values, overridden))
        resumed = stored.resumed_checkpoint(translation.values)
        if dialect and stored.began_in_first_release(resumed):
            assert resumed is not None
            translation.values = stored.as_first_read(
                translation.values, resumed, {k.removeprefix(_NATIVE) for k in given if k.startswith(_NATIVE)}
            )
        elif is_unnamed:
            prefixes = translation.values.get("data.prefixes")
            problems += command.program_problems(given, prefixes if isinstance(prefixes, list) else [])
        if problems := problems + translation.problems:
            raise_all([*problems, *_bad_values(translation.values)])
        complete = stored.with_pretrained_model(stored.with_saved_schedule(translation.values))
        if dialect:
            config = validate({**complete, **dialect.for_model(complete)})
        else:
            config = validate(with_defaults(complete, flatten(resumed.config) if resumed else {}))
        check_counts(config)
        if config.plugins and config.plugin_path is None:
            config = config.model_copy(update={"plugin_path": str(folder.resolve())})
        if dialect and not overridden & {"checkpoint.mode", translation.spellings["checkpoint.mode"]}:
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
        frozenset(translation.values),
    )


@functools.cache
def _foreign_text_keys() -> set[str]:
    rows = (row for dialect in DIALECTS for row in dialect.options if row.arity != "none")
    return {"name", *(row.key for row in rows if any(map(holds_text, row.fields)))}


def _is_text(key: str) -> bool:
    return holds_text(key.removeprefix(_NATIVE)) or key in _foreign_text_keys()


def _with_home(values: dict[str, Any]) -> dict[str, Any]:
    """No shell expands the ~ in a file. A folder that really has that name, as earlier runs made, is kept."""
    outputs = {field: Path(values[field]) for field in _OUTPUTS if str(values.get(field)).startswith("~/")}
    return values | {
        f: str(path.absolute() if os.path.exists(path) else path.expanduser())  # noqa: PTH110  Never raises.
        for f, path in outputs.items()
    }


def _check_mode(config: RunConfig) -> None:
    """Every NeMo file has a mode, so one that opposes the metric is left over from another metric."""
    checkpoint, natural = config.checkpoint, _natural_mode(config)
    if checkpoint.enabled and natural and checkpoint.mode not in ("auto", natural):
        raise TrainError(
            f"`checkpoint.mode` is {checkpoint.mode}, which would keep the checkpoints with the worst "
            f"{checkpoint.monitor}; add `checkpoint.mode`={natural} to the command."
        )


def _natural_mode(config: RunConfig) -> str | None:
    """min or max, as the monitored value is a loss or a score. None if it is no value that a run logs."""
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
    """Of a config with gaps, only what is wrong whatever fills them."""
    try:
        validate({field: value for field, value in values.items() if value != UNSET})
    except TrainError as error:
        return [problem for problem in error.problems if problem.is_certain]
    return []


def _without_unused_placeholders(given: Mapping[str, Any]) -> dict[str, Any]:
    """A file that asks for tables of pairs takes source and target files in their place, and the other way round."""
    instead = {"files": "sources", "sources": "files", "targets": "files"}

    def is_replaced(key: str) -> bool:
        section, _, name = key.rpartition(".")
        return given[key] == UNSET and given.get(f"{section}.{instead.get(name)}", UNSET) != UNSET

    return {key: value for key, value in given.items() if not is_replaced(key)}


def _with_placeholders(dialect: Dialect | None, given: Mapping[str, Any]) -> dict[str, Any]:
    filled = dict(given)
    for key in (key for key, value in given.items() if value == UNSET):
        row = dialect.find(key) if dialect else None
        fields = row.fields if row else (key,)
        if any(field.endswith(_DATA_PATHS) for field in fields):
            filled[key] = os.devnull
        elif key == "tokenizer.source":
            del filled[key]
    return filled


def _read_flags(words: list[str], dialect: Dialect) -> tuple[dict[str, Any], list[str]]:
    overrides = [word for word in words if word.lstrip("+").startswith(_NATIVE) and "=" in word]
    flags, problems = command.parse([word for word in words if word not in overrides], dialect)
    return {**flags, **read_overrides(overrides, _is_text)}, problems


def _take_native(given: Mapping[str, Any]) -> Translation:
    plain_first = sorted(given, key=lambda key: key.startswith(_NATIVE))
    values = {key.removeprefix(_NATIVE): given[key] for key in plain_first}
    unset = [
        f"{key} is still {UNSET}: add {key}=VALUE to the command." for key in values if values[key] == UNSET
    ]
    return Translation(values, problems=unset)


def _nemo_dialect(given: Mapping[str, Any]) -> Dialect | None:
    def has(*prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in given)

    if has("model.family", "batch.", "optimizer.") and not has("model.optim."):
        return None
    return next((dialect for dialect, signs in _SIGNS if has(*signs.split())), None)


def _translate(dialect: Dialect, given: Mapping[str, Any]) -> Translation:
    translation = dialect.translate({key: given[key] for key in given if not key.startswith(_NATIVE)})
    native = {key.removeprefix(_NATIVE): given[key] for key in given if key.startswith(_NATIVE)}
    if "tokenizer.source" in native:  # It replaces whichever tokenizer the foreign settings describe.
        translation.values = {k: v for k, v in translation.values.items() if not k.startswith("tokenizer.")}
    kind = str(native.get("optimizer.kind"))
    if ":" in kind or kind == "adafactor":  # What upstream assumes for its AdamW is no option of another's.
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
            translation.spellings[path] = _NATIVE + path
    return translation
