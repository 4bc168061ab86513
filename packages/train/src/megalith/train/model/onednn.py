"""Gives a model's large fp32 products to oneDNN. Torch gives them to MKL, which uses AVX-512 only on Intel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megalith.models import VocabularyHead
from megalith.train.torch_internals import is_inside_func_transform, onednn_linear

# Multiplications. Below this, making a kernel for a new shape takes longer than it saves.
SMALLEST_PRODUCT = 2**26


def onednn_is_faster() -> bool:
    """On AMD since Zen 5, which brought this instruction. Before it, AVX-512 was no wider than AVX2 inside."""
    cpu = torch.cpu.get_capabilities()
    is_zen5 = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_vp2intersect", False)
    return is_zen5 and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def use_onednn(model: nn.Module) -> None:
    """In place, for a model on the CPU. A layer that is split or adapted makes its own products, and is left."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
        elif isinstance(module, VocabularyHead):
            module.softmax = module.softmax._replace(faster_linear=_faster_linear)


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        linear = _faster_linear(x, self.weight)
        return linear(x.contiguous(), self.weight, self.bias) if linear else super().forward(x)


def _faster_linear(x: Tensor, weight: Tensor) -> Callable[[Tensor, Tensor, Tensor | None], Tensor] | None:
    suits = (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and (x.dim(), x.layout) == (2, torch.strided)
        and len(x) * weight.numel() >= SMALLEST_PRODUCT
        and x.dtype == weight.dtype == torch.float32
        and not (torch.is_autocast_enabled("cpu") or is_inside_func_transform())
    )
    return _linear if suits else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # A transposed first factor is copied, so the smaller one goes first.
    if bias is None and x.T.is_contiguous() and len(weight) < len(x):
        return _Product.apply(weight, x, None).T
    return _Product.apply(x, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), error = ctx.saved_tensors, error.contiguous()
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _linear(error, weight.T, None) if needs_x else None,
            _linear(error.T, x.T, None).contiguous() if needs_weight else None,
            error.sum(0) if needs_bias else None,
        )
