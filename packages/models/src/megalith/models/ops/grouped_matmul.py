"""The operators of a mixture of experts: copying rows to the experts, their grouped products, and summing back."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import devices
from .devices import compute_dtype

_BLACKWELL = (10, 0)


def grouped_linear(rows: Tensor, weight: Tensor, owners: Tensor, reference: bool = False) -> Tensor:
    """Multiplies each of [rows, in] by its expert's matrix in [experts, out, in], and returns [rows, out].

    `owners` is each row's expert, in rising order. If the weight has a `main_grad`, its gradient is added to that.
    The `reference` makes one product for each expert, and waits for the device.
    """
    dtype, main_grad = compute_dtype(weight), getattr(weight, "main_grad", None)
    rows, experts = rows.to(dtype), torch.arange(weight.shape[0], device=rows.device)
    ends = torch.searchsorted(owners, experts, right=True, out_int32=True)
    if reference:
        groups = rows.tensor_split(ends[:-1].tolist())
        return torch.cat([F.linear(*pair) for pair in zip(groups, weight.to(dtype), strict=True)])
    return _GroupedLinear.apply(rows, weight.to(dtype), ends, main_grad)


class _GroupedLinear(torch.autograd.Function):
    """Multiplies each expert's rows by its weight. Backward adds the weight's gradient to `main_grad`, if given."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, main_grad: Tensor | None) -> Tensor:
        ctx.main_grad = main_grad
        ctx.save_for_backward(rows, weight, ends)
        return _grouped_mm(rows, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight, ends), grad_output, grad_weight = ctx.saved_tensors, grad_output.contiguous(), None
        if ctx.needs_input_grad[1] and ctx.main_grad is not None:
            _add_weight_gradients(ctx.main_grad, grad_output, rows, ends)
        elif ctx.needs_input_grad[1]:
            grad_weight = _grouped_mm(grad_output.T, rows, ends)
        return _grouped_mm(grad_output, weight, ends), grad_weight, None, None


# The compiler traces torch's grouped_mm in bf16 only. As an operator of our own it compiles in any precision.
@torch.library.custom_op("megalith::grouped_mm", mutates_args=())
def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Multiplies in groups: of the rows of `left` if `right` is 3-D, and otherwise of the inner dimension, stacked."""
    if not left.numel():  # A rank's experts may all be idle.
        return _grouped_mm_result(left, right, ends).zero_()
    product = F.grouped_mm(left, right, offs=ends)
    if right.dim() == 2 and devices.capability(left) >= _BLACKWELL:
        # That card's kernel leaves the result of an empty group unwritten.
        product.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return product


@_grouped_mm.register_fake
def _grouped_mm_result(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    stacked = () if right.dim() == 3 else ends.shape
    return left.new_empty(*stacked, left.shape[0], right.shape[-1])


@torch.library.custom_op("megalith::add_grouped_weight_gradients", mutates_args=("total",))
def _add_weight_gradients(total: Tensor, grad_output: Tensor, rows: Tensor, ends: Tensor) -> None:
    """Adds each expert's grad_output' @ rows to its part of `total`. On a GPU that takes no pass of its own."""
    if (
        rows.numel()
        and rows.dtype in devices.FLASH_DTYPES
        and total.is_contiguous()
        and devices.has_triton(rows)
    ):
        from . import grouped_matmul_kernels

        grouped_matmul_kernels.add_weight_gradients(total, grad_output.contiguous(), rows.contiguous(), ends)
    else:
        total.add_(_grouped_mm(grad_output.T, rows, ends))


def copy_to_experts(x: Tensor, tokens: Tensor, places: Tensor | None) -> Tensor:
    """Returns x[tokens]: a row for each pair of a token and an expert.

    `places` is [tokens, top k], and lists the rows that each token was copied to. With it, the gradient is gathered.
    Without it, rows are added with atomic operations, which are slow on a GPU.
    """
    return x.index_select(0, tokens) if places is None else _CopyRows.apply(x, tokens, places)


def sum_from_experts(rows: Tensor, tokens: Tensor, places: Tensor | None, count: int) -> Tensor:
    """Returns [count, width], the sum of each token's rows. This is the transpose of `copy_to_experts`."""
    if places is None:
        return rows.new_zeros(count, rows.shape[1]).index_add_(0, tokens, rows)
    return _SumRows.apply(rows, tokens, places, count)


def _gathered_sums(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """Returns the sum of each token's rows, [count, width]. Tokens past the end of `places` are padding, and get 0."""
    gathered = rows.index_select(0, places.flatten())
    sums = gathered if places.shape[1] == 1 else gathered.unflatten(0, places.shape).sum(1)
    return sums if count == places.shape[0] else F.pad(sums, (0, 0, 0, count - places.shape[0]))


class _CopyRows(torch.autograd.Function):
    """Copies each token to its experts' rows. Backward sums those rows' gradients by a gather, not a scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.count = x.shape[0]
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _gathered_sums(grad_output, ctx.saved_tensors[0], ctx.count), None, None


class _SumRows(torch.autograd.Function):
    """Sums the experts' rows of each token. It is the transpose of `_CopyRows`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(tokens)
        return _gathered_sums(rows, places, count)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return grad_output.index_select(0, ctx.saved_tensors[0]), None, None, None
