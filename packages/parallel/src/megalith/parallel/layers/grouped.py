"""The product of rows with a stack of experts' matrices, whose gradient goes straight to the step's fp32 sum.

A grouped product cannot add to its result. One product for each expert can, but the host must know their rows.
It asks for them in the forward pass and reads them in the backward pass, so the device never runs out of work.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megalith.parallel.layers.linear import add_weight_gradient
from megalith.parallel.torch_internals import accumulated_gradient, working_copy


def accumulating_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[rows, in] and [experts, out, in] to [rows, out]. `ends` is [experts], int32: where each one's rows end.

    `weight` must be a working copy of FSDP2's, and `rows` must need a gradient.
    """
    return _Product.apply(rows, weight, ends)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        multiply = _multiply_in_graph if torch.compiler.is_compiling() else _multiply
        # Not among the saved tensors, which may be offloaded or recomputed.
        product, ctx.ends = multiply(rows, weight, ends)
        ctx.save_for_backward(rows, weight)
        return product

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        differentiate = _differentiate_in_graph if torch.compiler.is_compiling() else _differentiate
        rows, weight = ctx.saved_tensors
        return differentiate(gradient.contiguous(), rows, weight, ctx.ends), None, None


def _multiply(rows: Tensor, weight: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Also gives a copy of `ends` that is on its way to the host."""
    ends = ends.clone()
    if ends.is_cuda:
        on_host, arrival = ends.to("cpu", non_blocking=True), torch.cuda.Event()
        arrival.record()
        # A graph passes only tensors on, and any alias of them, so the mark is on the storage.
        vars(ends.untyped_storage())["sent"] = on_host, arrival
    return _grouped(rows, weight.mT, ends), ends


def _differentiate(errors: Tensor, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Returns the gradient of the rows, and accumulates the weight's."""
    of_rows = _grouped(errors, weight, ends)
    total, parameter = accumulated_gradient(weight), working_copy(weight)
    is_first = total is None and parameter.grad is None
    if is_first:  # It goes where autograd would put it, and FSDP2 starts its sum from that.
        parameter.grad = torch.empty_like(parameter)
    sums: Any = parameter.grad if total is None else total
    for own, (start, end) in zip(sums, pairwise([0, *_on_host(ends)]), strict=True):
        if start < end:
            add_weight_gradient(own, errors[start:end], rows[start:end], is_first=is_first)
        elif is_first:
            own.zero_()
    return of_rows


def _on_host(ends: Tensor) -> list[int]:
    if sent := vars(ends.untyped_storage()).get("sent"):  # A compiled block's offloading loses the mark.
        ends, arrival = sent
        arrival.synchronize()
    return ends.tolist()


def _grouped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if not len(rows):  # A rank's experts may all be idle.
        return rows.new_empty(0, matrices.shape[-1])
    return F.grouped_mm(rows, matrices, offs=ends)


_multiply_in_graph = torch.library.custom_op("megalith::stacked_forward", _multiply, mutates_args=())
_multiply_in_graph.register_fake(
    lambda rows, weight, ends: (rows.new_empty(rows.shape[0], weight.shape[1]), torch.empty_like(ends))
)
_differentiate_in_graph = torch.library.custom_op(
    "megalith::stacked_backward", _differentiate, mutates_args=()
)
_differentiate_in_graph.register_fake(lambda errors, rows, weight, ends: rows.new_empty(rows.shape))
