"""Llama."""

from typing import ClassVar

from ..config import GptConfig
from ..tensors.lazy import Tensors
from .common.base import Settings
from .common.decoder import Decoder, decoder_keys


class Llama(Decoder):
    """Converts Llama's config and weight names to and from Hugging Face's."""

    name, model_type = "Llama", "llama"
    form: ClassVar[Settings] = {"norm": "rmsnorm", "gated": True, "rotary_fraction": 1.0}
    keys = (
        *decoder_keys((32, 4096, 32, 11008, 32000), positions=2048, kv_heads=None),
        ("attention_bias", "bias", False),
        ("mlp_bias", "bias", False),
    )

    def to_config(self, settings: Settings, stored: Tensors) -> GptConfig:
        if settings.get("mlp_bias", False) != settings.get("attention_bias", False):
            raise ValueError("models whose attention_bias and mlp_bias differ are not supported")
        return super().to_config(settings, stored)
