"""Gives a model's large fp32 matrix products to oneDNN. Torch gives them to MKL, which uses AVX-512 only on Intel."""

from typing import Any

import torch
from torch import Tensor, nn

from .devices import Linear
from .logits import Softmax
from .torch_internals import is_inside_func_transform, onednn_linear

# In multiplications. Below this, making a kernel for a new shape takes longer than it saves.
SMALLEST_PRODUCT = 2**26
# Decoding repeats a few shapes with few rows. There oneDNN gains for any matrix of this many weights.
SMALLEST_DECODING_WEIGHT = 2**17
_FEW_ROWS = 64


def onednn_is_faster() -> bool:
    """Returns whether the CPU is an AMD since Zen 5. Before it, AVX-512 was no wider than AVX2 inside."""
    cpu = torch.cpu.get_capabilities()
    is_zen5 = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_vp2intersect", False)
    return is_zen5 and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def use_fast_cpu_linear(model: nn.Module, *, few_shapes: bool = False) -> None:
    """Makes the model's plain linear layers and its vocabulary head use oneDNN, on the CPUs where that is faster.

    A module that makes its own products is left as it is, unless it has a `faster_linear` for this to set, as LoRA's
    have. `few_shapes` is for training in a process where oneDNN keeps all its kernels: the layers then round their rows
    up, and the head is left as it is.
    """
    if not onednn_is_faster():
        return
    for module in list(model.modules()):
        if isinstance(softmax := getattr(module, "softmax", None), Softmax) and not few_shapes:
            vars(module)["softmax"] = softmax._replace(faster_linear=_faster_linear)
        if hasattr(module, "faster_linear"):
            vars(module)["faster_linear"] = _faster_linear
        for name, child in module.named_children():
            if type(child) is nn.Linear:
                module.add_module(name, OneDnnLinear(child, few_shapes))


class OneDnnLinear(nn.Linear):
    """Takes the place of a linear layer, and shares its parameters and hooks."""

    def __init__(self, layer: nn.Linear, few_shapes: bool = False) -> None:
        vars(self).update(vars(layer))
        self.few_shapes = few_shapes

    def forward(self, x: Tensor) -> Tensor:
        linear = _faster_linear(x, self.weight)
        if linear is _linear and self.few_shapes:
            linear = _linear_of_rounded_rows
        return linear(x.contiguous(), self.weight, self.bias) if linear else super().forward(x)


def _faster_linear(x: Tensor, weight: Tensor) -> Linear | None:
    """Returns a function to use in place of `F.linear`, or None if oneDNN cannot serve the case or would slow it."""
    suits = (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and (x.dim(), x.layout) == (2, torch.strided)
        and x.dtype == weight.dtype == torch.float32
        and not (torch.is_autocast_enabled("cpu") or is_inside_func_transform())
    )
    if not suits:
        return None
    if 0 < len(x) <= _FEW_ROWS and weight.numel() >= SMALLEST_DECODING_WEIGHT and not torch.is_grad_enabled():
        return _linear_of_few_rows
    if len(x) * weight.numel() < SMALLEST_PRODUCT:
        return None
    return _linear if torch.is_grad_enabled() else _linear_of_rounded_rows


def _linear_of_rounded_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Pads the rows by at most a sixteenth, since oneDNN keeps a kernel of a megabyte or two for each shape."""
    rows = len(x)
    if not x.is_contiguous() or not (extra := -rows % (1 << max(0, rows.bit_length() - 5))):
        return _linear(x, weight, bias)
    return _linear(torch.cat([x, x.new_zeros(extra, x.shape[1])]), weight, bias)[:rows]


def _linear_of_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes the transposed product, since oneDNN reorders its second factor at every call."""
    product = onednn_linear(weight, x, None).T.contiguous()
    return product if bias is None else product.add_(bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `F.linear` with oneDNN, with gradients."""
    # A transposed first factor is copied, so the smaller one goes first.
    if bias is None and x.T.is_contiguous() and len(weight) < len(x):
        return _Product.apply(weight, x, None).T
    return _Product.apply(x, weight, bias)


class _Product(torch.autograd.Function):
    """Computes a linear layer, forward and backward, with oneDNN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Returns those of the input's, the weight's and the bias's gradients that are needed."""
        (x, weight), grad_output = ctx.saved_tensors, grad_output.contiguous()
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _linear(grad_output, weight.T, None) if needs_x else None,
            _linear(grad_output.T, x.T, None).contiguous() if needs_weight else None,
            grad_output.sum(0) if needs_bias else None,
        )
