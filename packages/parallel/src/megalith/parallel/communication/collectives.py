"""Collectives that autograd can pass through. Rows (dimension 0) are what is gathered and scattered."""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from megalith.parallel.communication.world import Axis

Operation = Literal["copy", "sum", "gather", "scatter", "gather_copy", "sum_scatter"]
"""
copy: a tensor that all ranks have enters split work, so its gradient is summed.
sum: partial results become one that all ranks have.
scatter, gather: between all ranks having all rows, and each having its own.
gather_copy, sum_scatter: copy and sum, where the side outside the split work has only its own rows.
"""

_BACKWARD: dict[str, Operation] = {
    "copy": "sum",
    "sum": "copy",
    "gather": "scatter",
    "scatter": "gather",
    "gather_copy": "sum_scatter",
    "sum_scatter": "gather_copy",
}


def exchange(x: Tensor, operation: Operation, axis: Axis) -> Tensor:
    """Applies a collective to `x`, and its transpose to the gradient. All ranks of the axis must call this.

    Scattering first pads the rows with zeros to a multiple of the ranks, and a gather returns that padding.
    """
    if operation in ("scatter", "sum_scatter"):
        x = F.pad(x, (0, 0) * (x.dim() - 1) + (0, -x.shape[0] % axis.size))
    return _Exchange.apply(x, operation, axis)


class _Exchange(torch.autograd.Function):
    """Runs a collective in the forward pass, and its counterpart in `_BACKWARD` on the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, operation: Operation, axis: Axis) -> Tensor:
        ctx.operation, ctx.axis = operation, axis
        return _as_result(_communicate(x, operation, axis))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _communicate(gradient, _BACKWARD[ctx.operation], ctx.axis), None, None


def _as_result(filled: Tensor) -> Tensor:
    """Returns a view when compiling, as torch 2.11 loses the gradient of a result that was written in place."""
    return filled.view_as(filled) if torch.compiler.is_compiling() else filled


def _communicate(x: Tensor, operation: Operation, axis: Axis) -> Tensor:
    """Runs a collective without recording it for autograd."""
    if operation == "copy" or axis.size == 1:
        return x.view_as(x)
    if operation == "sum":
        return axis.sum(x.clone(memory_format=torch.contiguous_format))
    if operation in ("gather", "gather_copy"):
        return axis.stack(x).flatten(0, 1)
    if operation == "scatter":
        return x.unflatten(0, (axis.size, x.shape[0] // axis.size))[axis.rank].clone()
    return axis.sum_share(x)


def all_to_all(x: Tensor, receive: list[int], send: list[int], axis: Axis) -> Tensor:
    """Sends `send[i]` consecutive rows to rank i, and returns the `receive[i]` that came from each."""
    return _AllToAll.apply(x, receive, send, axis)


class _AllToAll(torch.autograd.Function):
    """Runs an all-to-all of rows, and sends their gradients back the way they came."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, receive: list[int], send: list[int], axis: Axis) -> Tensor:
        ctx.way_back = send, receive, axis
        received = x.new_empty(sum(receive), *x.shape[1:])
        dist.all_to_all_single(received, x.contiguous(), receive, send, group=axis.group)
        return _as_result(received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradient, *ctx.way_back), None, None, None
