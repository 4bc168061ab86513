"""GPT-2."""

from typing import ClassVar

from ..config import GptConfig
from ..config.limits import departures, require
from ..tensors.lazy import Tensors
from .common.base import Architecture, Settings, classic_departures
from .common.names import Names, within


class Gpt2(Architecture[GptConfig]):
    """Converts GPT-2's config and weight names to and from Hugging Face's."""

    name, task, model_type = "GPT2", "LMHeadModel", "gpt2"
    kind: ClassVar[Settings] = {"family": "gpt", "positions": "learned"}
    keys = (
        ("n_layer", "num_layers", 12),
        ("n_embd", "hidden_size", 768),
        ("n_head", "num_heads", 12),
        ("n_inner", "ffn_size", None),
        ("vocab_size", "vocab_size", 50257),
        ("n_positions", "max_positions", 1024),
        ("layer_norm_epsilon", "norm_epsilon", 1e-5),
        ("activation_function", "activation", "gelu_new"),
        ("scale_attn_weights", "scale_attention", True),
        ("tie_word_embeddings", "tie_embeddings", True),
        ("resid_pdrop", "hidden_dropout", 0.1),
        ("embd_pdrop", None, None),
        ("attn_pdrop", "attention_dropout", 0.1),
        ("initializer_range", "init_std", 0.02),
    )
    aliases: ClassVar[Settings] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    prefix, conv1d = "transformer.", True

    def names(self, config: GptConfig) -> Names:
        block = [
            ("attention_norm", "ln_1"),
            ("attention.qkv", "attn.c_attn"),
            ("attention.output", "attn.c_proj"),
            ("mlp_norm", "ln_2"),
            ("mlp.up", "mlp.c_fc"),
            ("mlp.down", "mlp.c_proj"),
        ]
        return [
            ("embedding", "transformer.wte"),
            ("decoder.position_embedding", "transformer.wpe"),
            *within("decoder.blocks.*", "transformer.h.*", *block),
            ("decoder.norm", "transformer.ln_f"),
            ("token_head", "lm_head"),
        ]

    def departures(self, config: GptConfig) -> list[str]:
        return classic_departures(config) + departures(config, norm_position="pre")

    def to_config(self, settings: Settings, stored: Tensors) -> GptConfig:
        require(settings, scale_attn_by_inverse_layer_idx=False)
        return GptConfig(**self.fields(settings))

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        return super().to_settings(config) | {"n_inner": config.ffn_size, "embd_pdrop": config.hidden_dropout}
