"""A model's settings as data. Nothing here imports torch."""

from .families import BertConfig, GptConfig, ModelConfig, T5Config, TransformerConfig
from .sections import DenseLayer, EmbeddingConfig, HeadConfig, MoeConfig, RerankerConfig, RotaryScaling

__all__ = [
    "BertConfig",
    "DenseLayer",
    "EmbeddingConfig",
    "GptConfig",
    "HeadConfig",
    "ModelConfig",
    "MoeConfig",
    "RerankerConfig",
    "RotaryScaling",
    "T5Config",
    "TransformerConfig",
]
