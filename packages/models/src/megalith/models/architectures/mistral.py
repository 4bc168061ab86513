"""Mistral, which is Llama with no biases and a sliding window."""

from .common.decoder import Decoder, decoder_keys


class Mistral(Decoder):
    """Converts Mistral's config and weight names to and from Hugging Face's."""

    name, model_type = "Mistral", "mistral"
    keys = (
        *decoder_keys((32, 4096, 32, 14336, 32000), positions=131072, kv_heads=8),
        ("sliding_window", "window", 4096),
    )
