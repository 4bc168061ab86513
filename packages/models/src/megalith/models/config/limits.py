"""Checks of whether a file format can express a config, and whether we can express a format's settings."""

from collections.abc import Mapping

from pydantic import BaseModel

from .families import ModelConfig
from .marks import RARE, marked_fields

# Properties that fill in a field's default, and the field that a message names in their place.
_SPELLINGS = {
    "kv_heads": "num_kv_heads",
    "head_width": "head_size",
    "norms_embeddings": "embedding_norm",
    "has_qkv_bias": "qkv_bias",
}


def require(settings: Mapping[str, object], **supported: object) -> None:
    """Raises ValueError if a foreign config has any other value for one of these keys."""
    for key, value in supported.items():
        if settings.get(key, value) != value:
            raise ValueError(f"models with {key} = {settings[key]!r} are not supported")


def departures(config: BaseModel, **allowed: object) -> list[str]:
    """Returns a phrase for each field whose value is not the allowed one. A tuple allows any of its values."""
    found = []
    for key, wanted in allowed.items():
        choices = wanted if isinstance(wanted, tuple) else (wanted,)
        if (value := getattr(config, key)) not in choices:
            only = " or ".join(map(str, choices))
            shown = "set" if isinstance(value, BaseModel) else value
            found.append(f"{_SPELLINGS.get(key, key)} is {shown}, not {only}")
    return found


def unusual(config: ModelConfig, *expressed: str) -> list[str]:
    """Returns the `departures` of the RARE fields from their defaults, apart from those that the format expresses."""
    usual = {name: type(config).model_fields[name].default for name in marked_fields(config, RARE)}
    usual |= {"norms_embeddings": config.norm_position == "post", "has_qkv_bias": config.bias}
    return departures(config, **{key: value for key, value in usual.items() if key not in expressed})
