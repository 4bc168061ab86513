"""The base of every config section."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Immutable and strict about names. Each field's docstring is its entry in the manual."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    def refuse_changed(self, section: str, names: tuple[str, ...], reason: str) -> None:
        """For validators: these fields would be ignored, so they must keep their defaults."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"`{section}.{name}` {reason}")
