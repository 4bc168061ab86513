"""A model's settings as data. Nothing here imports torch."""

from .families import BertConfig, GptConfig, ModelConfig, T5Config, TransformerConfig
from .sections import HeadConfig, MoeConfig, RotaryScaling

__all__ = [
    "BertConfig",
    "GptConfig",
    "HeadConfig",
    "ModelConfig",
    "MoeConfig",
    "RotaryScaling",
    "T5Config",
    "TransformerConfig",
]
