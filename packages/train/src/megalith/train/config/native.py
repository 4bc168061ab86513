"""Checks native values into a RunConfig, with messages for people, and writes one back as YAML."""

from collections.abc import Mapping
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from megalith.train.config.fields import flatten, native_fields, nest
from megalith.train.config.run import RunConfig
from megalith.train.errors import did_you_mean, raise_all


def validate(values: Mapping[str, Any]) -> RunConfig:
    """`values` maps dotted native fields to values."""
    nested = nest(values)
    for section in ("batch", "duration", "optimizer"):
        nested.setdefault(section, {})  # So that a message names the missing field, not its section.
    if isinstance(data := nested.get("data"), dict):
        data.setdefault("kind", "hdf5" if "path" in data else "pairs" if "train" in data else "indexed")
    try:
        return RunConfig.model_validate(nested)
    except ValidationError as error:
        # A union reports once for each of its members; the first says enough.
        first = {_path(detail): detail for detail in reversed(error.errors())}
        raise_all([_describe(path, detail) for path, detail in reversed(first.items())])
        raise


def to_yaml(config: RunConfig, *, short: bool = False) -> str:
    """The native file. The short form leaves out what is at its default."""
    values = config.model_dump(mode="json")
    if short:
        changed = flatten(config.model_dump(mode="json", exclude_defaults=True))
        # A pretrained model supplies the defaults of its own section, so none of those can be left out.
        always = ("version", "model.family", "data.kind", *(["model."] if config.init_from else []))
        values = nest({k: v for k, v in flatten(values).items() if k in changed or k.startswith(always)})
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
    if location[:1] in (["model"], ["data"]):
        del location[1:2]  # The family or kind that pydantic chose.
    prefixes = (".".join(location[:length]) for length in range(1, len(location)))
    return next((prefix for prefix in prefixes if prefix in native_fields()), ".".join(location))


def _describe(path: str, detail: ErrorDetails) -> str:
    match detail["type"]:
        case "missing":
            return f"`{path}` is not set; give it a value."
        case "extra_forbidden" if any(f"{field}.".startswith(f"{path}.") for field in native_fields()):
            return f"`{path}` means nothing to a {detail['loc'][1]} {detail['loc'][0]} section; remove it."
        case "extra_forbidden":
            sections = {field.rpartition(".")[0] for field in native_fields()}
            return f"{path} is not a native field.{did_you_mean(path, [*native_fields(), *sorted(sections)])}"
        case "union_tag_not_found" | "union_tag_invalid":
            choices = {"model": "`model.family` must be bert, gpt or t5."}
            return choices.get(path, "`data.kind` must be indexed, hdf5 or pairs.")
        case "value_error":
            return detail["msg"].removeprefix("Value error, ")
        case _:
            return f"`{path}` cannot be {detail['input']!r}: {detail['msg'][0].lower()}{detail['msg'][1:]}."
