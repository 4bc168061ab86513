"""The config as a flat list of dotted fields, and conversion between flat and nested values."""

import functools
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from megalith.train.config.run import RunConfig


@functools.cache
def native_fields() -> Mapping[str, FieldInfo]:
    """Returns every field of the config by its dotted path, over all model families and kinds of data."""
    fields: dict[str, FieldInfo] = {}
    for path, field in _walk(RunConfig, ""):
        fields.setdefault(path, field)
    return fields


def _walk(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    """Yields the dotted name and the definition of every field in a section and its subsections."""
    for name, field in section.model_fields.items():
        subsections = list(_sections_in(field.annotation))
        for subsection in subsections:
            yield from _walk(subsection, f"{prefix}{name}.")
        if not subsections:
            yield prefix + name, field


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yields the section classes in a type annotation, through any unions. A list counts as one value."""
    if typing.get_origin(annotation) is None:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
    elif typing.get_origin(annotation) is not list:
        for option in typing.get_args(annotation):
            yield from _sections_in(option)


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested values into dotted ones: {"a": {"b": 1}} becomes {"a.b": 1}. A list stays one value."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turns dotted values into nested ones. A later entry replaces an earlier one that is in its way."""
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, name = path.split(".")
        level = nested
        for parent in parents:
            if not isinstance(level.get(parent), dict):
                level[parent] = {}
            level = level[parent]
        level[name] = value
    return nested


def holds_text(field: str) -> bool:
    """Returns whether this is a native field that holds a name or a path, or a list of them."""

    def is_text(annotation: Any) -> bool:
        return annotation is str or any(map(is_text, typing.get_args(annotation)))

    return field in native_fields() and is_text(native_fields()[field].annotation)
