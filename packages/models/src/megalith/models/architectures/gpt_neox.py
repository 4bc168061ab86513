"""GPT-NeoX and Pythia: GPT-2 with rotary positions, and optionally its attention and MLP side by side."""

from typing import ClassVar

from ..config import GptConfig
from ..config.limits import departures, require
from ..tensors.lazy import Tensors
from .common.base import Architecture, Settings, classic_departures, common_keys
from .common.names import Names, within
from .common.rope import rope_departures, rope_scaling, rotary_fields


class GptNeoX(Architecture[GptConfig]):
    """Converts GPT-NeoX's config and weight names to and from Hugging Face's."""

    name, model_type = "GPTNeoX", "gpt_neox"
    kind: ClassVar[Settings] = {"family": "gpt", "positions": "rotary"}
    keys = (
        *common_keys((44, 6144, 64, 24576, 50432), positions=2048, activation="gelu", tied=False),
        ("rotary_emb_base", "rotary_base", 10000),
        ("rotary_pct", "rotary_fraction", 0.25),
        ("layer_norm_eps", "norm_epsilon", 1e-5),
        ("hidden_dropout", "hidden_dropout", 0.0),
        ("attention_dropout", "attention_dropout", 0.0),
    )
    expresses = ("branches", "rotary_scaling")
    prefix, splits_qkv = "gpt_neox.", False

    def names(self, config: GptConfig) -> Names:
        block = [
            ("attention_norm", "input_layernorm"),
            ("attention.qkv", "attention.query_key_value"),
            ("attention.output", "attention.dense"),
            ("mlp_norm", "post_attention_layernorm"),
            ("mlp.up", "mlp.dense_h_to_4h"),
            ("mlp.down", "mlp.dense_4h_to_h"),
        ]
        return [
            ("embedding", "gpt_neox.embed_in"),
            *within("decoder.blocks.*", "gpt_neox.layers.*", *block),
            ("decoder.norm", "gpt_neox.final_layer_norm"),
            ("token_head", "embed_out"),
            ("token_head", "lm_head"),
        ]

    def departures(self, config: GptConfig) -> list[str]:
        block = departures(
            config, norm_position="pre", scale_attention=True, branches=("sequential", "parallel")
        )
        return classic_departures(config, "rotary") + block + rope_departures(config)

    def to_config(self, settings: Settings, stored: Tensors) -> GptConfig:
        require(settings, attention_bias=True)
        branches = "parallel" if settings.get("use_parallel_residual", True) else "sequential"
        fields = self.fields(settings, scaled_init=False, branches=branches)
        return GptConfig(**fields | rotary_fields(settings, fields))

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        return super().to_settings(config) | {
            "use_parallel_residual": config.branches == "parallel",
            "rope_scaling": rope_scaling(config.rotary_scaling, config.rotary_interpolation),
        }
