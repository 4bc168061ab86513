"""The base of every config section."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator


class Section(BaseModel):
    """Makes a config section immutable, and refuses unknown keys. A field's docstring is its entry in the manual."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    def refuse_changed(self, section: str, names: tuple[str, ...], reason: str) -> None:
        """Raises a ValueError with this reason if one of these fields, which would be ignored, has been set."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"`{section}.{name}` {reason}")


class PluginSection(Section):
    """Names a class. Its other keys are that class's options, which are checked once it is imported."""

    model_config = ConfigDict(extra="allow")

    kind: str

    @field_validator("kind")
    @classmethod
    def _names_a_class(cls, kind: str) -> str:
        if not re.fullmatch(r"\w[\w.]*:[\w.<>]+", kind):
            raise ValueError(f"{kind} names no plug-in; write module:Class, without .py or a folder")
        return kind


def tag_of(section: Any, default: str | None = None) -> Any:
    """Returns the tag by which a union of sections chooses its member: the `kind`, or "plug-in" for module:Class."""
    kind = section.get("kind", default) if isinstance(section, dict) else getattr(section, "kind", None)
    return "plug-in" if ":" in str(kind) else kind
