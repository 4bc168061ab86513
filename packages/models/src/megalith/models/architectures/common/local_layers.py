"""Translates the settings of models whose layers are partly local (with a sliding window) and partly global."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...config import BertConfig, GptConfig, LocalRotary
from .rope import rope_scaling, rotary_fields

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


def window_pattern(is_local: Sequence[bool]) -> str:
    """Returns the shortest pattern of L and G whose repeats give these layers."""
    whole = "".join("L" if local else "G" for local in is_local)
    return next(whole[:n] for n in range(1, len(whole) + 1) if (whole[:n] * len(whole)).startswith(whole))


def local_fields(
    settings: Mapping[str, Any],
    fields: Mapping[str, Any],
    *,
    window: int | None,
    is_local: Sequence[bool],
    global_rope: Mapping[str, Any],
    local_rope: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns our fields for the window and for the rotary embeddings of both kinds of layer.

    The keyword arguments are what transformers 4's keys say. Its later keys `layer_types` and `rope_parameters` win.
    """
    if kinds := settings.get("layer_types"):
        if len(kinds) != fields["num_layers"] or not set(kinds) <= {_LOCAL, _GLOBAL}:
            raise ValueError(f"its layer_types must be {_LOCAL} or {_GLOBAL}, once for each layer")
        is_local = [kind == _LOCAL for kind in kinds]

    def rotary(kind: str, older: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the rotary fields of one kind of layer, from `rope_parameters` or else the `older` keys."""
        rope = {**older, **((settings.get("rope_parameters") or {}).get(kind) or {})}
        found = rotary_fields({"rope_parameters": rope}, {**fields, "rotary_base": rope["rope_theta"]})
        if found["rotary_fraction"] != 1:
            raise ValueError("models with a partial_rotary_factor are not supported")
        return {"rotary_interpolation": 1.0, "rotary_scaling": None} | found

    found, local = rotary(_GLOBAL, global_rope), rotary(_LOCAL, local_rope)
    if window is None or not any(is_local):
        return found
    own = {name: local[f"rotary_{name}"] for name in LocalRotary.model_fields}
    differs = any(value != found[f"rotary_{name}"] for name, value in own.items())
    return found | {
        "window": window,
        "window_pattern": window_pattern(is_local),
        "local_rotary": LocalRotary(**own) if differs else None,
    }


def local_rotary(config: BertConfig | GptConfig) -> LocalRotary:
    """Returns the rotary settings of the local layers, whether they are their own or the model's."""
    shared = {name: getattr(config, f"rotary_{name}") for name in LocalRotary.model_fields}
    return config.local_rotary or LocalRotary(**shared)


def local_settings(config: BertConfig | GptConfig) -> dict[str, Any]:
    """Returns transformers' `layer_types`, and its `rope_parameters` where the older keys cannot say the same."""
    local = local_rotary(config)
    layers = range(config.num_layers)
    settings: dict[str, Any] = {"layer_types": [_LOCAL if config.is_local(n) else _GLOBAL for n in layers]}
    rotaries = {
        _GLOBAL: (config.rotary_base, rope_scaling(config.rotary_scaling, config.rotary_interpolation)),
        _LOCAL: (local.base, rope_scaling(local.scaling, local.interpolation)),
    }
    if any(scaling for _, scaling in rotaries.values()):
        settings["rope_parameters"] = {
            kind: {"rope_type": "default", "rope_theta": float(base), **(scaling or {})}
            for kind, (base, scaling) in rotaries.items()
        }
    return settings


def local_departures(config: BertConfig | GptConfig) -> list[str]:
    """Returns what transformers cannot express of the local layers' rotary embedding."""
    own = config.local_rotary
    is_both = own and own.scaling and own.interpolation != 1
    return ["local_rotary has both a scaling and an interpolation"] if is_both else []
