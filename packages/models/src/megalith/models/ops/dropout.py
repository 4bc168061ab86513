"""Dropout that is fast on the CPU too."""

import torch
from torch import Tensor, nn

from .devices import is_eager_cpu

_LEVELS = 2**16


def dropout(x: Tensor, rate: float) -> Tensor:
    """Applies dropout to a CPU tensor. Torch makes a slow draw for each element; this cuts one draw into four."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    words = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    kept = draws.ge_(dropped - _LEVELS // 2).to(x.dtype)
    return x * kept.mul_(_LEVELS / (_LEVELS - dropped))


class Dropout(nn.Dropout):
    """Does what `nn.Dropout` does, and is faster on the CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training and self.p and is_eager_cpu(x) else super().forward(x)
