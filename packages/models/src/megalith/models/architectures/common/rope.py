"""Translates rotary settings, which transformers 4 calls `rope_scaling` and transformers 5 `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

from ...config import ModelConfig, RotaryScaling

_TURNS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}


def rotary_fields(settings: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns our rotary fields. `fields` are those that the top level of config.json has already given."""
    rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    fraction = rope.get("partial_rotary_factor") or settings.get("partial_rotary_factor")
    found = {
        "rotary_base": rope.get("rope_theta", fields["rotary_base"]),
        "rotary_fraction": fraction or fields.get("rotary_fraction", 1.0),
    }
    if kind in ("default", "linear"):
        return found | {"rotary_interpolation": rope["factor"] if kind == "linear" else 1.0}
    if kind not in _TURNS:
        raise ValueError(f"its rotary scaling is {kind!r}; linear, llama3 and yarn are supported")
    key, longest = "original_max_position_embeddings", fields["max_positions"]
    original = settings.get(key) or rope.get(key) or longest
    factor = rope["factor"] or longest / original
    slow, fast = (rope.get(key) for key in _TURNS[kind])
    scaling = {"factor": factor, "original_positions": original, "slow_turns": slow or 1, "fast_turns": fast}
    if kind == "yarn":
        scaling |= {
            "attention_factor": _attention_factor(rope, factor),
            "truncate": rope.get("truncate", True),
        }
        # Its users switch it on, and leave the limit as it was.
        found["max_positions"] = max(longest, int(factor * original))
    return found | {"rotary_scaling": RotaryScaling(kind=kind, **scaling)}


def _attention_factor(rope: Mapping[str, Any], factor: float) -> float | None:
    """Returns YaRN's factor on the rotated channels, or None for its default."""
    if rope.get("attention_factor") is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (
            0.1 * rope[key] * math.log(max(factor, 1)) + 1 for key in ("mscale", "mscale_all_dim")
        )
        return above / below
    return rope.get("attention_factor")


def rope_scaling(scaling: RotaryScaling | None, interpolation: float) -> dict[str, object] | None:
    """Returns transformers' `rope_scaling`, or None if positions are not scaled."""
    if scaling is None:
        return None if interpolation == 1 else {"rope_type": "linear", "factor": interpolation}
    turns = float(scaling.slow_turns), float(scaling.kept_turns)
    return {
        "rope_type": scaling.kind,
        "factor": float(scaling.factor),
        "original_max_position_embeddings": scaling.original_positions,
        **dict(zip(_TURNS[scaling.kind], turns, strict=True)),
        **({"attention_factor": scaling.attention_factor} if scaling.attention_factor else {}),
        **({} if scaling.truncate else {"truncate": False}),
    }


def rope_departures(config: ModelConfig) -> list[str]:
    """Returns what transformers cannot express of the rotary settings."""
    is_both = config.rotary_scaling and config.rotary_interpolation != 1
    return ["rotary_scaling and rotary_interpolation are both set"] if is_both else []
