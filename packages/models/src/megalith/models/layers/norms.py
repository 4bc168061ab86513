"""Normalisation layers."""

from torch import nn

from ..config import TransformerConfig


def make_norm(config: TransformerConfig, width: int | None = None) -> nn.Module:
    kind = nn.LayerNorm if config.norm == "layernorm" else nn.RMSNorm
    return kind(width or config.hidden_size, config.norm_epsilon, elementwise_affine=config.norm_weights)
