"""DeepSeek-V3: latent attention, and after a few dense blocks, routed experts in groups beside a shared one."""

import math
from typing import Any, ClassVar

from ..config import GptConfig, LatentAttentionConfig
from ..config.limits import require
from .common.base import Settings
from .common.decoder import Decoder, decoder_keys
from .common.experts import SigmoidSparseDecoder
from .common.names import Names, within

# A key of config.json, our field of `latent`, and transformers' default.
_LATENT_KEYS = (
    ("q_lora_rank", "query_rank", 1536),
    ("kv_lora_rank", "kv_rank", 512),
    ("qk_nope_head_dim", "key_size", 128),
    ("qk_rope_head_dim", "rotary_size", 64),
    ("v_head_dim", "value_size", 128),
    ("rope_interleave", "interleaved", True),
)


class DeepseekV3(SigmoidSparseDecoder):
    """Converts DeepSeek-V3's config and weight names to and from Hugging Face's."""

    name, model_type = "DeepseekV3", "deepseek_v3"
    keys = tuple(
        row
        for row in decoder_keys((61, 7168, 128, 18432, 129280), positions=4096, kv_heads=None)
        if row[1] not in ("num_kv_heads", "head_size")
    )
    form: ClassVar[Settings] = {**Decoder.form, "qk_norm": True}
    moe_defaults: ClassVar[Settings] = {
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
    }
    expresses = (*SigmoidSparseDecoder.expresses, "latent", "attention_scale")
    splits_qkv, needs_experts = False, False

    def block_names(self) -> list[tuple[str, str]]:
        return [row for row in super().block_names() if not row[0].startswith("attention.")]

    def names(self, config: GptConfig) -> Names:
        has_query_latent = config.latent and config.latent.query_rank
        attention = within(
            "decoder.blocks.*.attention",
            "model.layers.*.self_attn",
            ("query_down", "q_a_proj"),
            ("query_norm", "q_a_layernorm"),
            ("query", "q_b_proj" if has_query_latent else "q_proj"),
            ("key_value_down", "kv_a_proj_with_mqa"),
            ("key_value_norm", "kv_a_layernorm"),
            ("key_value", "kv_b_proj"),
            ("output", "o_proj"),
        )
        return [*attention, *super().names(config)]

    def departures(self, config: GptConfig) -> list[str]:
        found = super().departures(config) + ["it has no latent attention"] * (config.latent is None)
        if config.attention_scale and _stretch(config) <= 1:
            found.append("attention_scale is set without a rotary scaling")
        return found

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        require(
            settings, attention_bias=False, moe_layer_freq=1, scoring_func="sigmoid", topk_method="noaux_tc"
        )
        sizes = {field: settings.get(key, default) for key, field, default in _LATENT_KEYS}
        latent = LatentAttentionConfig(**sizes | {"interleaved": bool(sizes["interleaved"])})
        fields = super().own_fields(settings) | {"latent": latent}
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        if rope.get("rope_type", rope.get("type", "default")) != "default" and rope.get("mscale_all_dim"):
            # YaRN's correction of the attention temperature applies to all channels, rotated or not.
            correction = 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
            if correction != 1:
                fields["attention_scale"] = correction**2 / math.sqrt(latent.key_size + latent.rotary_size)
        return fields

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        settings: dict[str, Any] = super().to_settings(config)
        settings |= {key: getattr(config.latent, field) for key, field, _ in _LATENT_KEYS}
        if config.attention_scale:
            rope, unit = settings["rope_scaling"], 0.1 * math.log(_stretch(config))
            correction = math.sqrt(config.attention_scale * math.sqrt(config.head_width))
            rope["mscale_all_dim"] = round((correction - 1) / unit, 10)
            if rope["rope_type"] == "yarn":  # Other programs take the attention factor from the two mscales.
                rope["mscale"] = round(
                    (rope.setdefault("attention_factor", 1 + unit) * correction - 1) / unit, 10
                )
        return settings | {"num_key_value_heads": config.num_heads, "num_nextn_predict_layers": 0}


def _stretch(config: GptConfig) -> float:
    """Returns the factor by which rotary scaling lengthens the context."""
    return config.rotary_scaling.factor if config.rotary_scaling else config.rotary_interpolation
