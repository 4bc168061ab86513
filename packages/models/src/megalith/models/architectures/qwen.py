"""Qwen2, which is Llama with biases on Q, K and V only, and Qwen3, which norms Q and K instead."""

from typing import Any, ClassVar

from ..config import GptConfig
from ..config.limits import require
from .common.base import Settings
from .common.decoder import Decoder, decoder_keys


class Qwen2(Decoder):
    """Converts Qwen2's config and weight names to and from Hugging Face's."""

    name, model_type = "Qwen2", "qwen2"
    keys = decoder_keys((32, 4096, 32, 22016, 151936), positions=32768, kv_heads=32)
    form: ClassVar[Settings] = {**Decoder.form, "qkv_bias": True}
    expresses = (*Decoder.expresses, "window", "has_qkv_bias")

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        require(settings, attention_bias=False)
        window = settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None
        slides = {kind == "sliding_attention" for kind in settings.get("layer_types") or ()} or {
            number >= settings.get("max_window_layers", 28)
            for number in range(settings.get("num_hidden_layers", 32))
        }
        if window and len(slides) > 1:
            raise ValueError("only some of its layers have a sliding window, which is not supported")
        return {"window": window if True in slides else None}

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        sliding = {"use_sliding_window": True, "sliding_window": config.window, "max_window_layers": 0}
        return super().to_settings(config) | (sliding if config.window else {})


class Qwen3(Qwen2):
    """Converts Qwen3 as Qwen2, with norms on the queries and keys in place of the biases."""

    name, model_type = "Qwen3", "qwen3"
    keys = decoder_keys((32, 4096, 32, 22016, 151936), positions=32768, kv_heads=32, head_size=128)
    form: ClassVar[Settings] = {**Decoder.form, "qk_norm": True}
    expresses = (*Decoder.expresses, "window")
