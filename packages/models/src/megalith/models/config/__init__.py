"""A model's settings as data. Nothing here imports torch."""

from .families import BertConfig, GptConfig, ModelConfig, T5Config
from .layers import LayerDescription, Rotary
from .marks import unshaped_settings
from .sections import (
    DenseLayer,
    EmbeddingConfig,
    HeadConfig,
    LatentAttentionConfig,
    LocalRotary,
    MoeConfig,
    RerankerConfig,
    RotaryScaling,
)
from .transformer import TransformerConfig

__all__ = [
    "BertConfig",
    "DenseLayer",
    "EmbeddingConfig",
    "GptConfig",
    "HeadConfig",
    "LatentAttentionConfig",
    "LayerDescription",
    "LocalRotary",
    "ModelConfig",
    "MoeConfig",
    "RerankerConfig",
    "Rotary",
    "RotaryScaling",
    "T5Config",
    "TransformerConfig",
    "unshaped_settings",
]
