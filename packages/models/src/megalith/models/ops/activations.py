"""The activations, by their names in a config."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

# The approximate GELU is x sigmoid(_LINEAR x + _CUBIC x^3).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def gelu_tanh(x: Tensor) -> Tensor:
    """Returns the tanh approximation of the GELU."""
    is_trained_on_cpu = x.requires_grad and x.is_cpu and not torch.compiler.is_compiling()
    if is_trained_on_cpu and x.dtype == torch.float32:
        return _SigmoidGelu.apply(x)
    return F.gelu(x, approximate="tanh")


class _SigmoidGelu(torch.autograd.Function):
    """Computes the approximate GELU with one sigmoid, and saves its slope. Torch's takes a slow tanh in each pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        """Returns the activation, and saves its derivative so that backward is one multiplication."""
        factor = torch.addcmul(x.new_tensor(_LINEAR), x, x, value=_CUBIC)
        gate = (factor * x).sigmoid_()
        y = x * gate
        # The slope is gate + (1 - gate) y (3 factor - 2 _LINEAR).
        slope = torch.add(x.new_tensor(-2 * _LINEAR), factor, alpha=3, out=factor).mul_(y)
        ctx.save_for_backward(slope.lerp_(x.new_ones(()), gate))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0]


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "silu": F.silu,
}
