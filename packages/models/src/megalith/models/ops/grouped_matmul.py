"""Matrix products of groups of rows, each group with its own expert's matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


# The compiler traces grouped_mm in bf16 only. As an operator of our own it compiles in any precision.
@torch.library.custom_op("megalith::grouped_mm", mutates_args=())
def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if not left.numel():  # A rank's experts may all be idle.
        return _grouped_mm_shape(left, right, ends).zero_()
    product = F.grouped_mm(left, right, offs=ends)
    if right.dim() == 2:  # A matrix for each group. Blackwell's kernel leaves that of an empty one unwritten.
        product.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return product


def _grouped_mm_shape(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    stacked = () if right.dim() == 3 else ends.shape
    return left.new_empty(*stacked, left.shape[0], right.shape[-1])


grouped_mm.register_fake(_grouped_mm_shape)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _grouped_mm_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
    rows, matrices, ends = ctx.saved_tensors
    gradient = gradient.contiguous()
    of_matrices = grouped_mm(gradient.T, rows, ends).mT if ctx.needs_input_grad[1] else None
    return grouped_mm(gradient, matrices.mT, ends), of_matrices, None


grouped_mm.register_autograd(_grouped_mm_backward, setup_context=_save_inputs)
