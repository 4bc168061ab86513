"""Validates native fields into a `RunConfig`, with readable messages, and writes a config back as short YAML."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from megalith.train.config.data import DATA_CLASSES, implied_kind
from megalith.train.config.fields import flatten, native_fields, nest
from megalith.train.config.run import RunConfig
from megalith.train.config.writing import dump_yaml
from megalith.train.dialects.native_defaults import with_defaults
from megalith.train.errors import Problem, TrainError, did_you_mean


def validate(values: Mapping[str, Any]) -> RunConfig:
    """Returns the config that these dotted native fields give. Raises every problem that they have."""
    nested = nest(values)
    for section in ("batch", "duration", "optimizer"):
        nested.setdefault(section, {})  # So that a message names the missing field, not its section.
    if isinstance(data := nested.get("data"), dict):
        data.setdefault("kind", implied_kind(data))
    try:
        config = RunConfig.model_validate(nested)
    except ValidationError as error:
        # A union reports an error for each of its members, of which the first is enough.
        first = {_path(detail): detail for detail in reversed(error.errors())}
        raise TrainError(*(_describe(path, detail) for path, detail in reversed(first.items()))) from None
    _check_family(config)
    return config


def _check_family(config: RunConfig) -> None:
    """Raises if the task cannot train this kind of model."""
    try:
        if config.model:
            config.data.check_model(config.model)
    except ValueError as error:
        raise TrainError(str(error)) from None


def to_short_yaml(config: RunConfig) -> str:
    """Returns the shortest native file that gives this config."""
    values = flatten(config.model_dump(mode="json"))
    changed = flatten(config.model_dump(mode="json", exclude_defaults=True))
    always = ["version", "model.family", "data.kind", "lora.rank"]
    if config.init_from:  # The pretrained model would supply any field of its section that was left out.
        always.append("model.")
    kept = {
        field: value for field, value in values.items() if field in changed or field.startswith(tuple(always))
    }
    # A field at its usual value must stay too if a short command would get another value for it.
    filled = with_defaults(kept)
    needed = {
        field: value for field, value in values.items() if field in kept or filled.get(field, value) != value
    }
    return dump_yaml(nest(needed))


def _path(detail: ErrorDetails) -> str:
    """Returns the dotted field that one of pydantic's errors is about."""
    location = [str(part) for part in detail["loc"]]
    if location[:1] in (["model"], ["data"], ["optimizer"]):
        del location[1:2]  # The family or kind that pydantic chose.
    prefixes = (".".join(location[:length]) for length in range(1, len(location)))
    return next((prefix for prefix in prefixes if prefix in native_fields()), ".".join(location))


def _describe(path: str, detail: ErrorDetails) -> Problem:
    """Turns one of pydantic's errors into a problem that names the field and the fix."""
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
                "data": f"`data.kind` must be {', '.join(DATA_CLASSES)} or module:Class.",
                "optimizer": "`optimizer.kind` must be adamw, muon, lamb, adafactor or module:Class.",
            }
            return Problem.of(choices[path])
        case "value_error":
            return Problem.of(detail["msg"].removeprefix("Value error, "))
        case _:
            reason = detail["msg"][0].lower() + detail["msg"][1:]
            return Problem.of(f"`{path}` cannot be {detail['input']!r}: {reason}.", is_certain=True)
