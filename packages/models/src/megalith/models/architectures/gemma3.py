"""Gemma 3's text model: Llama with local and global layers, and norms on both sides of each branch.

The text model is also read out of a multimodal `gemma3` checkpoint, whose vision tower is left out.
"""

import re
from typing import Any, ClassVar

from ..config import GptConfig
from ..config.limits import departures, require
from ..tensors.lazy import Tensors
from .common.base import Settings
from .common.decoder import Decoder, decoder_keys
from .common.local_layers import local_departures, local_fields, local_rotary, local_settings

_MULTIMODAL = "gemma3"
_VISION = r"(model\.)?(vision_tower|multi_modal_projector)\."
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")


class Gemma3(Decoder):
    """Converts the config and weight names of Gemma 3's text model to and from Hugging Face's."""

    name, model_type, other_model_types = "Gemma3", "gemma3_text", (_MULTIMODAL,)
    keys = (
        *(
            row
            for row in decoder_keys((26, 2304, 8, 9216, 262208), positions=131072, kv_heads=4, head_size=256)
            if row[1] not in ("activation", "tie_embeddings")
        ),
        ("hidden_activation", "activation", "gelu_pytorch_tanh"),
        ("tie_word_embeddings", "tie_embeddings", True),
        ("final_logit_softcapping", "logit_softcap", None),
    )
    form: ClassVar[Settings] = {
        **{field: value for field, value in Decoder.form.items() if field != "norm"},
        **dict.fromkeys(("qk_norm", "output_norms", "scale_embeddings"), True),
    }
    expresses = (
        *Decoder.expresses,
        *("window", "window_pattern", "local_rotary", "attention_scale", "logit_softcap"),
    )

    def block_names(self) -> list[tuple[str, str]]:
        return [
            *(row for row in super().block_names() if row[0] != "mlp_norm"),
            ("attention_output_norm", "post_attention_layernorm"),
            ("mlp_norm", "pre_feedforward_layernorm"),
            ("mlp_output_norm", "post_feedforward_layernorm"),
        ]

    def departures(self, config: GptConfig) -> list[str]:
        found = super().departures(config) + departures(config, norm=("rmsnorm1p", "rmsnorm"))
        scalar = (config.attention_scale or 1) ** -2
        if abs(scalar - round(scalar)) > 1e-5 * scalar:
            found.append("attention_scale is not 1 / sqrt(a whole number)")
        return found + local_departures(config)

    def flat_settings(self, settings: Settings) -> Settings:
        outer = {key: value for key, value in settings.items() if value is not None}
        return {**(settings.get("text_config") or {}), **outer} if _is_multimodal(settings) else settings

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        switches = ("attention_bias", "attn_logit_softcapping", "use_bidirectional_attention")
        require({key: settings[key] for key in switches if settings.get(key)}, **dict.fromkeys(switches))
        scalar = settings.get("query_pre_attn_scalar", 256)
        is_usual = scalar == settings.get("head_dim", 256)
        return {"norm": "rmsnorm1p", "attention_scale": None if is_usual else scalar**-0.5}

    def position_fields(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        period = settings.get("sliding_window_pattern", 6)
        return local_fields(
            settings,
            fields,
            window=settings.get("sliding_window", 4096),
            is_local=[(number + 1) % period > 0 for number in range(fields["num_layers"])],
            global_rope={
                "rope_theta": settings.get("rope_theta", 1e6),
                **(settings.get("rope_scaling") or {}),
            },
            local_rope={"rope_theta": settings.get("rope_local_base_freq", 1e4)},
        )

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        scalar = config.attention_scale**-2 if config.attention_scale else config.head_width
        period = {"sliding_window_pattern": len(config.window_pattern)}
        return {
            **super().to_settings(config),
            **local_settings(config),
            **(period if config.window_pattern.lstrip("L") == "G" else {}),
            "query_pre_attn_scalar": round(scalar),
            "sliding_window": config.window or config.max_positions,
            "rope_local_base_freq": float(local_rotary(config).base),
        }

    def class_name(self, config: GptConfig) -> str:
        return super().class_name(config).replace("ForSequence", "TextForSequence")

    def plain_name(self, name: str) -> str:
        return _LANGUAGE_MODEL.sub("", name).removeprefix(self.prefix)

    def read(self, config: GptConfig, stored: Tensors) -> Tensors:
        return super().read(config, {name: stored[name] for name in stored if not re.match(_VISION, name)})

    def adapt(self, config: GptConfig, tensors: Tensors) -> None:
        """Subtracts 1 from the weights of a plain RMSNorm, since Gemma's multiplies by 1 + weight."""
        if config.norm == "rmsnorm":
            for name in [name for name in tensors if name.endswith("norm.weight")]:
                tensors[name] = tensors[name].then(lambda scale: scale.float() - 1)

    def adapter_prefix(self, base: Settings) -> str:
        return "model.language_model." if _is_multimodal(base) else self.prefix


def _is_multimodal(settings: Settings) -> bool:
    return settings.get("model_type") == _MULTIMODAL
