"""Rotary positions and T5's relative position bias."""

import math

import torch
from torch import Tensor

from .config import TransformerConfig


def rotary_angles(config: TransformerConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [tokens, 1, turned channels / 2]."""
    exponents = torch.arange(0, config.rotary_width, 2, device=positions.device) / config.rotary_width
    angles = positions[:, None, None] / config.rotary_interpolation * (1 / config.rotary_base**exponents)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns [tokens, heads, head size]. Channel i pairs with channel i + half, as in Megatron and Llama."""
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)


def relative_buckets(config: TransformerConfig, offsets: Tensor, *, two_sided: bool) -> Tensor:
    """The bucket of each key position minus query position: exact when near, logarithmic when far."""
    buckets = config.relative_buckets // 2 if two_sided else config.relative_buckets
    distances = offsets.abs() if two_sided else (-offsets).clamp(min=0)
    exact = buckets // 2
    growth = (distances.clamp(min=exact) / exact).log() / math.log(config.relative_max_distance / exact)
    far = (exact + (growth * (buckets - exact)).long()).clamp(max=buckets - 1)
    bucket = torch.where(distances < exact, distances, far)
    return bucket + buckets * (offsets > 0) if two_sided else bucket
