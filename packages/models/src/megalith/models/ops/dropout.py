"""Dropout that is fast on the CPU too."""

import torch
from torch import Tensor, nn

from .devices import is_eager_cpu


class Dropout(nn.Dropout):
    """Torch's CPU dropout makes a slow draw per element. This cuts each 64-bit draw into four."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and is_eager_cpu(x)):
            return super().forward(x)
        levels = 2**16
        dropped = min(round(self.p * levels), levels - 1)
        words = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: x.numel()].view(x.shape)
        kept = draws.ge_(dropped - levels // 2).to(x.dtype)
        return x * kept.mul_(levels / (levels - dropped))
