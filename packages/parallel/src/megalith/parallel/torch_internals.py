"""Every use that this package makes of torch's private names. They are why the requirement has an upper bound."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

COMPILER_MODULE = "torch._dynamo"


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replaces each parameter and buffer with its conversion, as `Module.to` does. FSDP2 follows the change."""
    model._apply(convert)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Returns the dict in which a module keeps its parameters. Assigning to it is much faster than `setattr`."""
    return module._parameters


def map_tensors(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """Returns a copy of nested containers with `change` applied to each tensor."""
    return tree_map_only(Tensor, change, nest)


def make_root(unit: Any) -> None:
    """Initialises FSDP2's root module. Without this, FSDP2 treats the first block that runs as the root."""
    unit._get_fsdp_state()._lazy_init()


def reduce_unused_too(unit: Any) -> None:
    """Makes an FSDP2 module give zero gradients to the parameters that a backward pass did not reach.

    FSDP2 reduces the gradients that exist by position, and another rank's pass may have reached other parameters.
    """
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    post_backward = group.post_backward

    def fill_first(*arguments: Any) -> None:
        """Gives each unused parameter a gradient of zeros, and then lets FSDP2 reduce them."""
        for record in group.fsdp_params:
            copy = getattr(record, "_unsharded_param", None)
            if copy is not None and copy.requires_grad and copy.grad is None:
                copy.grad = torch.zeros_like(copy)
        post_backward(*arguments)

    group.post_backward = fill_first


def view_base(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def start_sum(tensor: Tensor, group: str, parts: int) -> Tensor:
    """Starts to sum a tensor over the process group of that name, and returns what `finish_sum` takes.

    With one part it is an all-reduce in place. With more it is a reduce-scatter along the rows.
    """
    if parts > 1:
        return torch.ops._c10d_functional.reduce_scatter_tensor(tensor, "sum", parts, group)
    return torch.ops._c10d_functional.all_reduce_(tensor, "sum", group)


def finish_sum(started: Tensor) -> Tensor:
    """Waits for the sum that `start_sum` began, and returns it."""
    return torch.ops._c10d_functional.wait_tensor(started)


def scaled_mm(left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, fast: bool) -> Tensor:
    """Returns the bf16 product of a row-major and a column-major FP8 matrix, scaled by row and by column."""
    return torch._scaled_mm(
        left, right, left_scales, right_scales, out_dtype=torch.bfloat16, use_fast_accum=fast
    )
