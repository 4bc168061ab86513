"""Checks native values into a RunConfig, with messages for people, and writes one back as YAML."""

from collections.abc import Mapping
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from megalith.train.config.data import IndexedData
from megalith.train.config.fields import flatten, native_fields, nest
from megalith.train.config.run import RunConfig
from megalith.train.dialects.native_defaults import with_defaults
from megalith.train.errors import Problem, TrainError, did_you_mean

# The families that read each of these fields of IndexedData.
_DATA_FIELD_FAMILIES = {
    "mask_probability": ("bert", "t5"),
    "validation_mask_probability": ("bert", "t5"),
    "whole_words": ("bert", "t5"),
    "short_probability": ("bert", "t5"),
    "decoder_length": ("t5",),
    "shuffle_documents": ("gpt",),
    "eod_mask_loss": ("gpt",),
    "reset_position_ids": ("gpt",),
    "reset_attention_mask": ("gpt",),
}
_TRAINED_FAMILIES = {
    "hdf5": ("bert",),
    "pairs": ("t5",),
    "classification": ("bert", "gpt"),
    "tagging": ("bert",),
    "spans": ("bert",),
    "chat": ("gpt",),
}


def validate(values: Mapping[str, Any]) -> RunConfig:
    """`values` maps dotted native fields to values."""
    nested = nest(values)
    for section in ("batch", "duration", "optimizer"):
        nested.setdefault(section, {})  # So that a message names the missing field, not its section.
    if isinstance(data := nested.get("data"), dict):
        data.setdefault("kind", "hdf5" if "path" in data else "pairs" if "train" in data else "indexed")
    try:
        config = RunConfig.model_validate(nested)
    except ValidationError as error:
        # A union reports once for each of its members; the first says enough.
        first = {_path(detail): detail for detail in reversed(error.errors())}
        raise TrainError(*(_describe(path, detail) for path, detail in reversed(first.items()))) from None
    _check_family(config)
    return config


def _check_family(config: RunConfig) -> None:
    family, data = config.model and config.model.family, config.data
    if family not in (needed := _TRAINED_FAMILIES.get(data.kind, ())) and needed:
        raise TrainError(f"{data.kind} data trains a {' or '.join(needed)} model, but this one is a {family}")
    if isinstance(data, IndexedData):
        unread = tuple(name for name, families in _DATA_FIELD_FAMILIES.items() if family not in families)
        try:
            data.refuse_changed("data", unread, f"means nothing to a {family} model; remove it")
        except ValueError as error:
            raise TrainError(str(error)) from None


def to_yaml(config: RunConfig, *, short: bool = False) -> str:
    """The native file. The short form leaves out what is at its default."""
    values = config.model_dump(mode="json")
    if short:
        changed = flatten(config.model_dump(mode="json", exclude_defaults=True))
        # A pretrained model supplies the defaults of its own section, so none of those can be left out.
        always = (
            "version",
            "model.family",
            "data.kind",
            "lora.rank",
            *(["model."] if config.init_from else []),
        )
        flat = flatten(values)
        kept = {k: v for k, v in flat.items() if k in changed or k.startswith(always)}
        # Nor can a field that a short command would fill in otherwise.
        filled = with_defaults(kept)
        values = nest({k: v for k, v in flat.items() if k in kept or filled.get(k, v) != v})
    return dump_yaml(values)


def dump_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, and quotes text that our reader would take for a number or a reference."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, list):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        if isinstance(data, str) and ("${" in data or data[:1].isdigit()):
            return self.represent_scalar("tag:yaml.org,2002:str", data.replace("${", r"\${"), style="'")
        return super().represent_data(data)


def _path(detail: ErrorDetails) -> str:
    location = [str(part) for part in detail["loc"]]
    if location[:1] in (["model"], ["data"], ["optimizer"]):
        del location[1:2]  # The family or kind that pydantic chose.
    prefixes = (".".join(location[:length]) for length in range(1, len(location)))
    return next((prefix for prefix in prefixes if prefix in native_fields()), ".".join(location))


def _describe(path: str, detail: ErrorDetails) -> Problem:
    match detail["type"]:
        case "missing" if path == "callbacks":
            return Problem.of("each entry of `callbacks` needs a kind, such as {kind: module:Class}.")
        case "missing":
            return Problem.of(f"`{path}` is not set; give it a value.")
        case "extra_forbidden" if any(f"{field}.".startswith(f"{path}.") for field in native_fields()):
            return Problem.of(
                f"`{path}` means nothing to a {detail['loc'][1]} {detail['loc'][0]} section; remove it."
            )
        case "extra_forbidden":
            sections = {field.rpartition(".")[0] for field in native_fields()}
            hint = did_you_mean(path, [*native_fields(), *sorted(sections)])
            return Problem(f"{path} is not a native field.{hint}", (path,), is_certain=True)
        case "union_tag_not_found" | "union_tag_invalid":
            choices = {
                "model": "`model.family` must be bert, gpt or t5.",
                "data": f"`data.kind` must be indexed, {', '.join(_TRAINED_FAMILIES)} or module:Class.",
                "optimizer": "`optimizer.kind` must be adamw, muon, lamb, adafactor or module:Class.",
            }
            return Problem.of(choices[path])
        case "value_error":
            return Problem.of(detail["msg"].removeprefix("Value error, "))
        case _:
            reason = detail["msg"][0].lower() + detail["msg"][1:]
            return Problem.of(f"`{path}` cannot be {detail['input']!r}: {reason}.", is_certain=True)
