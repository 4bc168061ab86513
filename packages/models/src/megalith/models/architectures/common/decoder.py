"""The converter that Llama and the decoders derived from it share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ...config import GptConfig
from ...config.limits import departures
from ...tensors.lazy import Tensors
from .base import Architecture, Keys, Settings, common_keys
from .names import Names, within
from .rope import rope_departures, rope_scaling, rotary_fields


def decoder_keys(
    sizes: Sequence[int],
    *,
    positions: int,
    kv_heads: int | None,
    head_size: int | None = None,
    base: int = 10000,
    epsilon: float = 1e-6,
    activation: str = "silu",
) -> Keys:
    """Returns the keys of a decoder like Llama, with these defaults. `sizes` are as for `common_keys`."""
    return (
        *common_keys(sizes, positions=positions, activation=activation, tied=False),
        ("num_key_value_heads", "num_kv_heads", kv_heads),
        ("head_dim", "head_size", head_size),
        ("rope_theta", "rotary_base", base),
        ("rope_scaling", None, None),
        ("rms_norm_eps", "norm_epsilon", epsilon),
        ("attention_dropout", "attention_dropout", 0.0),
    )


class Decoder(Architecture[GptConfig]):
    """Converts a decoder with Llama's weight names. Subclasses change `form`, `block_names` and `own_fields`."""

    kind: ClassVar[Settings] = {"family": "gpt", "positions": "rotary"}
    form: ClassVar[Settings] = {"norm": "rmsnorm", "gated": True, "bias": False, "rotary_fraction": 1.0}
    expresses: tuple[str, ...] = ("rotary_scaling",)
    prefix = "model."

    def block_names(self) -> list[tuple[str, str]]:
        """Returns pairs of our module path and transformers' within one block."""
        return [
            ("attention_norm", "input_layernorm"),
            *((f"attention.{part}", f"self_attn.{part[0]}_proj") for part in ("q", "k", "v", "output")),
            *((f"attention.{part}_norm", f"self_attn.{part[0]}_norm") for part in ("query", "key")),
            ("mlp_norm", "post_attention_layernorm"),
            *((f"mlp.{part}", f"mlp.{part}_proj") for part in ("gate", "up", "down")),
        ]

    def names(self, config: GptConfig) -> Names:
        return [
            ("embedding", "model.embed_tokens"),
            *within("decoder.blocks.*", "model.layers.*", *self.block_names()),
            ("decoder.norm", "model.norm"),
            ("token_head", "lm_head"),
        ]

    def departures(self, config: GptConfig) -> list[str]:
        return departures(config, **self.form, norm_position="pre", scale_attention=True) + rope_departures(
            config
        )

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        """Returns the fields of our config that `keys` and `form` do not give."""
        return {}

    def position_fields(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        """Returns the fields for positions, given all the others."""
        return rotary_fields(settings, fields)

    def to_config(self, settings: Settings, stored: Tensors) -> GptConfig:
        fields = self.fields(settings, **self.form, hidden_dropout=0.0, scaled_init=False) | self.own_fields(
            settings
        )
        config = GptConfig(**fields | self.position_fields(settings, fields))
        if config.rotary_fraction != self.form.get("rotary_fraction", config.rotary_fraction):
            raise ValueError(
                f"models with partial_rotary_factor = {config.rotary_fraction} are not supported"
            )
        return config

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        rotary = {
            "rope_theta": float(config.rotary_base),
            "rope_scaling": rope_scaling(config.rotary_scaling, config.rotary_interpolation),
        }
        return super().to_settings(config) | rotary
