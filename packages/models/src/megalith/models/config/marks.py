"""Marks on config fields, as in `Annotated[bool, UNSHAPED, RARE]`.

Code that needs all the fields of some kind reads the marks, so a new field is declared in one place.
"""

from enum import Enum
from typing import Any

from pydantic import BaseModel


class Mark(Enum):
    """A property of a config field, which decides how weights and file formats are checked against it."""

    UNSHAPED = "It can change what a model computes without changing the shape of any weight."
    RARE = "A file format can express only its default, unless the format's converter says otherwise."


UNSHAPED, RARE = Mark.UNSHAPED, Mark.RARE


def marked_fields(config: BaseModel, mark: Mark) -> list[str]:
    """Returns the names of the config's own fields that have the mark."""
    return [name for name, field in type(config).model_fields.items() if mark in field.metadata]


def unshaped_settings(config: BaseModel) -> dict[str, Any]:
    """Returns the values of the UNSHAPED fields by dotted name, including those in the sections that are set."""
    values = {name: getattr(config, name) for name in marked_fields(config, UNSHAPED)}
    for name, section in config:
        if isinstance(section, BaseModel):
            values |= {f"{name}.{key}": value for key, value in unshaped_settings(section).items()}
    return values
