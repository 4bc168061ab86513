"""With half-precision weights, gradients go straight to the step's fp32 sum, with no pass of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.parametrize import is_parametrized

from megalith.parallel.layers.grouped import accumulating_product
from megalith.parallel.layers.linear import Projection, is_plain_linear
from megalith.parallel.torch_internals import accumulated_gradient, mark_working_copies

# Each expert takes a product of its own. A GPU should add a smaller matrix in less time than that takes to start.
SMALLEST_EXPERT = 2**22


def accumulate_directly(units: Sequence[nn.Module]) -> None:
    """`units` are FSDP2's, with the root last. A module with a `running_sum` attribute is given a function there.

    That function takes a weight in a backward pass, and gives the sum of its gradients so far, or None before the
    first. A gradient that is added to the sum must not be returned to autograd too.

    A module with an `accumulating_product` attribute and a `weight` of [experts, out, in] is given that function.
    """
    for unit in units:
        unit.register_forward_pre_hook(mark_working_copies)
    for unit in units[:-1]:
        for layer in filter(is_plain_linear, unit.modules()):
            if not isinstance(layer, FSDPModule):  # A block that is one layer must keep its class.
                Projection.of(layer).accumulates = True
    for module in units[-1].modules():
        if _is_plain_table(module):
            module.__class__ = Table
        if hasattr(module, "running_sum"):
            vars(module)["running_sum"] = accumulated_gradient
        if hasattr(module, "accumulating_product") and _is_large_stack(module):
            vars(module)["accumulating_product"] = accumulating_product


def _is_large_stack(module: Any) -> bool:
    if is_parametrized(module) or module.weight is None:  # Another pipeline stage may have it.
        return False
    return module.weight.shape[1:].numel() >= SMALLEST_EXPERT


def _is_plain_table(module: nn.Module) -> bool:
    return type(module) is nn.Embedding and not (
        module.padding_idx is not None or module.max_norm or module.scale_grad_by_freq or module.sparse
    )


class Table(nn.Embedding):
    running_sum: Any = None

    def forward(self, ids: Tensor) -> Tensor:
        return look_up(ids, self.weight, self.running_sum)


def look_up(ids: Tensor, table: Tensor, running_sum: Any) -> Tensor:
    # A table smaller than the result costs little to add whole, and its rows would each be hit many times.
    if running_sum is None or len(table) <= ids.numel() or torch.compiler.is_compiling():
        return nn.functional.embedding(ids, table)
    return _LookUp.apply(ids, table, running_sum)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, running_sum: Any) -> Tensor:
        ctx.running_sum = running_sum
        ctx.save_for_backward(ids, table)
        return nn.functional.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        ids, table = ctx.saved_tensors
        if (total := ctx.running_sum(table)) is None:
            return None, torch.ops.aten.embedding_dense_backward(gradient, ids, len(table), -1, False), None
        ids, rows = ids.flatten(), gradient.reshape(-1, table.shape[1]).to(total.dtype)
        # On each device, the one that adds in a fixed order.
        if total.is_cuda:
            total.index_put_((ids,), rows, accumulate=True)
        else:
            total.index_add_(0, ids, rows)
        return None, None, None
