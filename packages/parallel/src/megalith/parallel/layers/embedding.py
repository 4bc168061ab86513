"""An embedding whose backward pass adds its rows straight to the weight's fp32 `main_grad`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megalith.parallel import devices


class AccumulatingEmbedding(nn.Embedding):
    """Takes the place of a plain nn.Embedding, and shares its weight and hooks."""

    def __init__(self, embedding: nn.Module) -> None:
        nn.Module.__init__(self)
        vars(self).update(vars(embedding))

    def forward(self, ids: Tensor) -> Tensor:
        return look_up(ids, self.weight)


def is_plain_embedding(module: nn.Module) -> bool:
    """Returns whether a module does nothing but look rows up."""
    if type(module) is not nn.Embedding or "forward" in vars(module):
        return False
    return module.padding_idx is None and not (module.max_norm or module.scale_grad_by_freq or module.sparse)


def look_up(ids: Tensor, weight: Tensor) -> Tensor:
    """Returns the rows of `weight` for `ids`. If the weight has a `main_grad`, no dense gradient is made for it."""
    # A weight smaller than the result costs little to add whole, and its rows would each be hit many times.
    if torch.compiler.is_compiling() or not hasattr(weight, "main_grad") or len(weight) <= ids.numel():
        return F.embedding(ids, weight)
    return _LookUp.apply(ids, weight)


class _LookUp(torch.autograd.Function):
    """Looks rows up, and in backward adds their gradients to `weight.main_grad`."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Any) -> Tensor:
        ctx.main_grad = weight.main_grad
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, None]:
        (ids,), total = ctx.saved_tensors, ctx.main_grad
        devices.add_rows(total, ids.flatten(), grad_output.reshape(-1, total.shape[1]).to(total.dtype))
        return None, None
