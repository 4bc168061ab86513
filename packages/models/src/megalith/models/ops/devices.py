"""Questions about a tensor's device and dtype, and a matrix product that accumulates in place."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from .toolchain import missing_tool

FLASH_DTYPES = (torch.bfloat16, torch.float16)

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Does what `F.linear` does."""


def is_eager_cpu(x: Tensor) -> bool:
    """Returns whether `x` is on the CPU, and the caller is not being compiled."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def is_free_to_read(x: Tensor) -> bool:
    """Returns whether Python can look at values without a wait. A subclass, such as a fake tensor, may have none."""
    return is_eager_cpu(x) and type(x) is Tensor


def has_flash(x: Tensor) -> bool:
    """Returns whether the device of `x` has flash attention, and the user has not turned it off."""
    return capability(x) >= (8, 0) and torch.backends.cuda.flash_sdp_enabled()


def has_triton(x: Tensor) -> bool:
    """Returns whether our Triton kernels can be built and run on the device of `x`."""
    return capability(x) >= (8, 0) and _can_build_kernels()


def capability(x: Tensor) -> tuple[int, int]:
    """Returns the compute capability of the GPU that holds `x`, or (0, 0) on any other device."""
    return torch.cuda.get_device_capability(x.device) if x.is_cuda else (0, 0)


@cache
def _can_build_kernels() -> bool:
    return missing_tool("cuda") is None


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype that a linear layer would compute in."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def add_product(
    total: Tensor, left: Tensor, right: Tensor, beta: int = 1, linear: Linear | None = None
) -> None:
    """Sets `total` to beta x total + left @ right, where beta is 0 or 1. `total` may have a wider dtype."""
    if left.dtype == total.dtype and not linear:
        total.addmm_(left, right, beta=beta)
    elif left.is_cuda:
        torch.addmm(total, left, right, beta=beta, out_dtype=total.dtype, out=total)
    else:
        (total.add_ if beta else total.copy_)(linear(left, right.T, None) if linear else left @ right)
