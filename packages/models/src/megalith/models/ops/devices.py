"""Questions about a tensor's device and dtype, and a matrix product that accumulates in place."""

from collections.abc import Callable

import torch
from torch import Tensor

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Does what `F.linear` does."""

RunningSum = Callable[[Tensor], Tensor | None]
"""Gives a weight's gradient over the step so far, in fp32, if its backward pass may add straight to that."""


def is_eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def is_free_to_read(x: Tensor) -> bool:
    """Whether Python can look at values without a wait. A subclass, such as a fake tensor, may have none."""
    return is_eager_cpu(x) and type(x) is Tensor


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a linear layer would work in."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def add_product(
    total: Tensor, left: Tensor, right: Tensor, beta: int = 1, linear: Linear | None = None
) -> None:
    """`total` may be wider than the factors. With a `beta` of 0, what it held is not read."""
    if left.dtype == total.dtype and not linear:
        total.addmm_(left, right, beta=beta)
    elif left.is_cuda:
        torch.addmm(total, left, right, beta=beta, out_dtype=total.dtype, out=total)
    else:
        (total.add_ if beta else total.copy_)(linear(left, right.T, None) if linear else left @ right)
