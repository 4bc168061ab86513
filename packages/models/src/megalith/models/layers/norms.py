"""Normalisation layers."""

from torch import Tensor, nn
from torch.nn import functional as F

from ..config import TransformerConfig


class ZeroCentredRmsNorm(nn.RMSNorm):
    """An RMSNorm that multiplies by 1 + weight. It works in fp32, where that sum keeps the weight's digits."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


def make_norm(config: TransformerConfig, width: int | None = None, epsilon: float | None = None) -> nn.Module:
    """Returns a norm of the config's kind. The width and the epsilon default to the model's."""
    width, epsilon = width or config.hidden_size, epsilon or config.norm_epsilon
    if config.norm == "layernorm":
        return nn.LayerNorm(width, epsilon, config.norm_weights, bias=config.norm_bias)
    kind = ZeroCentredRmsNorm if config.norm == "rmsnorm1p" else nn.RMSNorm
    return kind(width, epsilon, config.norm_weights)
