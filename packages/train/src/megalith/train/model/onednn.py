"""Linear layers whose large fp32 products go to oneDNN. Torch gives them to MKL, which uses AVX-512 only on Intel."""

from typing import Any

import torch
from torch import Tensor, nn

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
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _Linear


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not _suits(x, self.weight):
            return super().forward(x)
        return _Product.apply(x.contiguous(), self.weight, self.bias)


def _suits(x: Tensor, weight: Tensor) -> bool:
    return (
        type(x) is Tensor
        and x.dim() == 2
        and len(x) * weight.numel() >= SMALLEST_PRODUCT
        and x.dtype == weight.dtype == torch.float32
        and x.layout == torch.strided
        and not (torch.is_autocast_enabled("cpu") or is_inside_func_transform())
    )


class _Product(torch.autograd.Function):
    """`F.linear` of [rows, width]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), error = ctx.saved_tensors, error.contiguous()
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _Product.apply(error, weight.T, None) if needs_x else None,
            _weight_gradient(error, x) if needs_weight else None,
            error.sum(0) if needs_bias else None,
        )


def _weight_gradient(error: Tensor, x: Tensor) -> Tensor:
    """The first factor is copied to transpose it, so the narrower one goes first."""
    if error.shape[1] <= x.shape[1]:
        return _Product.apply(error.T, x.T, None)
    return _Product.apply(x.T, error.T, None).T.contiguous()
