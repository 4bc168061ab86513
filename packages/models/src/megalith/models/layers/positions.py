"""Rotary positions, T5's relative position bias, and ALiBi."""

import math

import torch
from torch import Tensor

from ..config import RotaryScaling, TransformerConfig


def rotary_angles(config: TransformerConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [tokens, 1, turned channels / 2]."""
    exponents = torch.arange(0, config.rotary_width, 2, device=positions.device) / config.rotary_width
    frequencies, size = 1 / config.rotary_base**exponents, 1.0
    if scaling := config.rotary_scaling:
        stretched = (_llama3_shares if scaling.kind == "llama3" else _yarn_shares)(
            config, scaling, frequencies
        )
        frequencies = torch.lerp(frequencies, frequencies / scaling.factor, stretched.clamp(0, 1))
        if scaling.kind == "yarn":
            size = scaling.attention_factor or 0.1 * math.log(max(scaling.factor, 1)) + 1
    angles = positions[:, None, None] / config.rotary_interpolation * frequencies
    return angles.cos() * size, angles.sin() * size


def _llama3_shares(_: TransformerConfig, scaling: RotaryScaling, frequencies: Tensor) -> Tensor:
    """How far each frequency is stretched: linear in its turns."""
    turns = scaling.original_positions * frequencies / math.tau
    return (scaling.kept_turns - turns) / (scaling.kept_turns - scaling.slow_turns)


def _yarn_shares(config: TransformerConfig, scaling: RotaryScaling, frequencies: Tensor) -> Tensor:
    """The same, linear in its channel."""
    first, last = (
        config.rotary_width / 2 * math.log(scaling.original_positions / turns / math.tau, config.rotary_base)
        for turns in (scaling.kept_turns, scaling.slow_turns)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.rotary_width - 1)
    return (torch.arange(len(frequencies), device=frequencies.device) - first) / (last - first or 0.001)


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


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for the largest power of two of the heads; the others fall between its first terms."""
    whole, number = 2 ** (heads.bit_length() - 1), torch.arange(heads, device=device)
    return torch.exp2(-8 / whole * torch.where(number < whole, number + 1.0, number - whole + 0.5))
