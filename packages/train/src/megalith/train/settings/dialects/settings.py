"""The door: a command line in any dialect becomes one RunConfig."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megalith.train.errors import Problem, TrainError, raise_all
from megalith.train.settings.defaults import with_defaults
from megalith.train.settings.dialects import megatron_flags, nemo_hdf5, nemo_megatron, nemo_t5
from megalith.train.settings.dialects.native import validate
from megalith.train.settings.dialects.option import UNSET, Dialect, Translation
from megalith.train.settings.dialects.yaml_file import read_overrides, read_yaml
from megalith.train.settings.fields import flatten, holds_text, native_fields
from megalith.train.settings.pairs import PairData
from megalith.train.settings.run import RunConfig
from megalith.train.settings.versions import upgrade
from megalith.train.storage.pretrained import Pretrained
from megalith.train.storage.run_folder import checkpoint_to_resume

DIALECTS = (nemo_megatron.BERT, nemo_hdf5.HDF5, nemo_t5.T5, nemo_megatron.GPT, megatron_flags.FLAGS)

_NATIVE = "megalith."
_LARGEST_COUNT = 10**15
# By a field's last name.
_LARGEST = {
    "workers": 256,
    **dict.fromkeys(("pipeline", "virtual_stages"), 1024),
    **dict.fromkeys(("num_layers", "num_decoder_layers", "sentence_head_layers", "token_head_layers"), 4096),
    **dict.fromkeys(
        ("devices", "tensor", "context", "expert", "rank", "num_heads", "head_size", "num_experts"), 4096
    ),
    **dict.fromkeys(("nodes", "extra_ids", "token_types", "relative_buckets"), 1 << 16),
    **dict.fromkeys(("hidden_size", "ffn_size", "num_classes"), 1 << 20),
    **dict.fromkeys(
        ("vocab_size", "max_positions", "seq_length", "decoder_length", "max_target_length"), 1 << 24
    ),
    **dict.fromkeys(
        ("micro_size", "global_size", "accumulation", "micro_batch_size", "global_batch_size"), 1 << 24
    ),
    "seed": 2**64,
}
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
    dialect: Dialect | None = megatron_flags.FLAGS
    folder = Path()
    if words[0].startswith("--"):
        given = _read_flags(words)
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
    if not needs_data and "data.seq_length" in translation.values:
        translation.values.setdefault("data.prefixes", os.devnull)
    overridden = {word.lstrip("+").removeprefix(_NATIVE).partition("=")[0] for word in words[1:]}
    try:
        translation.values = _with_home(upgrade(translation.values, overridden))
        if translation.problems:
            raise_all([*translation.problems, *_bad_values(translation.values)])
        complete = _with_pretrained_model(translation.values)
        config = validate(complete if dialect else with_defaults(complete))
        _check_counts(config)
        if config.plugins and config.plugin_path is None:
            config = config.model_copy(update={"plugin_path": str(folder.resolve())})
        if dialect and not overridden & {"checkpoint.mode", translation.spellings["checkpoint.mode"]}:
            _check_mode(config)
    except TrainError as error:
        raise error.spelled(translation.spellings) from None
    rows = {key: dialect and dialect.find(key) for key in translation.without_effect}
    return Settings(config, translation.spellings, {key: row.note for key, row in rows.items() if row})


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
        f: str(path.absolute() if path.exists() else path.expanduser()) for f, path in outputs.items()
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
    if monitor.startswith("validation_") and isinstance(data, PairData) and data.validation:
        from megalith.eval import EvalError, Scorer

        with suppress(EvalError):
            return "max" if Scorer(data.validation.metric.name).higher_is_better else "min"
    return None


def _check_counts(config: RunConfig) -> None:
    """A slip of the finger in one of these would keep the checks themselves busy for hours."""
    values = flatten(config.model_dump())
    raise_all(
        [
            f"`{name}` ({count:,}) is above the limit of {limit:,}; check it."
            for name, count in values.items()
            if name in native_fields()
            and isinstance(count, int)
            and count > (limit := _LARGEST.get(name.rpartition(".")[2], _LARGEST_COUNT))
        ]
    )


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


def _read_flags(words: list[str]) -> dict[str, Any]:
    overrides = [word for word in words if word.lstrip("+").startswith(_NATIVE) and "=" in word]
    flags = megatron_flags.parse([word for word in words if word not in overrides])
    return {**flags, **read_overrides(overrides, _is_text)}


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
    if has("model.language_model.", "model.train_ds."):
        return nemo_hdf5.HDF5
    if has("model.data.train_ds."):
        return nemo_t5.T5
    if has("model.encoder.", "model.data.seq_length_dec"):
        raise TrainError("NeMo's T5 pretraining file is not read; start from configs/t5-pretrain-small.yaml.")
    if has("model.bert_binary_head", "model.data.masked_lm_prob"):
        return nemo_megatron.BERT
    return nemo_megatron.GPT if has("trainer.", "model.optim.", "model.data.") else None


def _translate(dialect: Dialect, given: Mapping[str, Any]) -> Translation:
    translation = dialect.translate({key: given[key] for key in given if not key.startswith(_NATIVE)})
    native = {key.removeprefix(_NATIVE): given[key] for key in given if key.startswith(_NATIVE)}
    if "tokenizer.source" in native:  # It replaces whichever tokenizer the foreign settings describe.
        translation.values = {k: v for k, v in translation.values.items() if not k.startswith("tokenizer.")}
    if ":" in str(
        native.get("optimizer.kind")
    ):  # What upstream assumes for its AdamW is no option of another's.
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


def _with_pretrained_model(values: dict[str, Any]) -> dict[str, Any]:
    source = values.get("init_from")
    if (source is not None or "model.num_layers" not in values) and (resumed := _resumed_model(values)):
        return resumed | values
    if source is None:
        if (
            ("data.train.sources" in values or "data.train.files" in values)
            and ":" not in str(values.get("data.kind"))
            and "model.num_layers" not in values
        ):
            raise TrainError(
                "there is no model to fine-tune: set `init_from`, for example to google-t5/t5-small."
            )
        return values
    hparams = values.get("init_hparams")
    model = Pretrained(str(source), None if hparams is None else str(hparams))
    pretrained = model.config()
    if model.is_padded() and any(key.startswith("tokenizer.") and values[key] for key in values):
        # The run's tokenizer will tell where the padding starts.
        pretrained = pretrained.model_copy(update={"vocab_size": None})
    if values.get("model.family", pretrained.family) != pretrained.family:
        raise TrainError(
            f"`init_from` names a {pretrained.family} model, but this run trains a {values['model.family']}."
        )
    own = pretrained.model_dump()
    if values.get("data.kind", "indexed") in ("indexed", "hdf5", "chat"):  # These predict tokens.
        own |= {"head": None} if own.get("head") else {}
        own |= {"token_head_layers": 1} if own.get("token_head_layers") == 0 else {}
    return {**flatten(own, "model."), **values}


def _resumed_model(values: Mapping[str, Any]) -> dict[str, Any] | None:
    """The model of the checkpoint that these settings resume. What is wrong with the folder is reported later."""
    folder = Path(str(values.get("run_dir", RunConfig.model_fields["run_dir"].default)))
    resume, wanted = values.get("checkpoint.resume", "auto"), values.get("checkpoint.resume_from")
    with suppress(TrainError, OSError, ValueError):
        checkpoint = checkpoint_to_resume(folder, resume, wanted and str(wanted))
        if checkpoint and checkpoint.config["model"]:
            model = flatten(checkpoint.config["model"], "model.") | checkpoint.pretrained_settings
            return model if values.get("model.family") in (None, model["model.family"]) else None
    return None
