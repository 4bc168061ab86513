"""Rotary positions, T5's relative position bias, and ALiBi."""

import math

import torch
from torch import Tensor

from ..config import Rotary, RotaryScaling, TransformerConfig


def rotary_angles(rotary: Rotary, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the cosines and sines for [tokens] positions, each [tokens, 1, rotated channels / 2]."""
    exponents = torch.arange(0, rotary.width, 2, device=positions.device) / rotary.width
    frequencies, size = 1 / rotary.base**exponents, 1.0
    if scaling := rotary.scaling:
        stretched = (_llama3_shares if scaling.kind == "llama3" else _yarn_shares)(
            rotary, scaling, frequencies
        )
        frequencies = torch.lerp(frequencies, frequencies / scaling.factor, stretched.clamp(0, 1))
        if scaling.kind == "yarn":
            size = scaling.attention_factor or 0.1 * math.log(max(scaling.factor, 1)) + 1
    angles = positions[:, None, None] / rotary.interpolation * frequencies
    return angles.cos() * size, angles.sin() * size


def _llama3_shares(_: Rotary, scaling: RotaryScaling, frequencies: Tensor) -> Tensor:
    """Returns how far Llama 3 stretches each frequency, from 0 to 1. It is linear in the number of rotations."""
    turns = scaling.original_positions * frequencies / math.tau
    return (scaling.kept_turns - turns) / (scaling.kept_turns - scaling.slow_turns)


def _yarn_shares(rotary: Rotary, scaling: RotaryScaling, frequencies: Tensor) -> Tensor:
    """Returns how far YaRN stretches each frequency, from 0 to 1. It is linear in the channel's index."""
    first, last = (
        rotary.width / 2 * math.log(scaling.original_positions / turns / math.tau, rotary.base)
        for turns in (scaling.kept_turns, scaling.slow_turns)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary.width - 1)
    return (torch.arange(len(frequencies), device=frequencies.device) - first) / (last - first or 0.001)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the first channels of [tokens, heads, head size]. Channel i pairs with i + half, as in Llama."""
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)


def relative_buckets(config: TransformerConfig, offsets: Tensor, *, two_sided: bool) -> Tensor:
    """Returns T5's bucket for each key position minus query position: exact when near, logarithmic when far."""
    buckets = config.relative_buckets // 2 if two_sided else config.relative_buckets
    distances = offsets.abs() if two_sided else (-offsets).clamp(min=0)
    exact = buckets // 2
    growth = (distances.clamp(min=exact) / exact).log() / math.log(config.relative_max_distance / exact)
    far = (exact + (growth * (buckets - exact)).long()).clamp(max=buckets - 1)
    bucket = torch.where(distances < exact, distances, far)
    return bucket + buckets * (offsets > 0) if two_sided else bucket


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """Returns ALiBi's [heads] slopes: a geometric series, with any heads beyond a power of two between its terms."""
    whole, number = 2 ** (heads.bit_length() - 1), torch.arange(heads, device=device)
    return torch.exp2(-8 / whole * torch.where(number < whole, number + 1.0, number - whole + 0.5))
