"""Every use that this package makes of torch's private names. They are why the requirement has an upper bound."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.utils._pytree import tree_map_only

__all__ = [
    "COMPILER_MODULE",
    "accumulated_gradient",
    "convert_tensors",
    "finish_sum",
    "make_root",
    "map_tensors",
    "mark_working_copies",
    "reduce_unused_too",
    "replicate",
    "start_sum",
    "view_base",
    "working_copy",
]

COMPILER_MODULE = "torch._dynamo"


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `to` and `to_empty` are made of. FSDP2 follows it."""
    model._apply(convert)


def map_tensors(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    return tree_map_only(Tensor, change, nest)


def make_root(unit: Any) -> None:
    """Initialises FSDP2's root module. Without this, FSDP2 treats the first block that runs as the root."""
    unit._get_fsdp_state()._lazy_init()


def reduce_unused_too(unit: Any) -> None:
    """FSDP2 reduces the gradients that exist, by position, and another rank's pass may have made others."""
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    post_backward = group.post_backward

    def fill_first(*arguments: Any) -> None:
        for record in group.fsdp_params:
            copy = getattr(record, "_unsharded_param", None)
            is_summed = record.unsharded_accumulated_grad is not None
            if copy is not None and copy.requires_grad and copy.grad is None and not is_summed:
                copy.grad = torch.zeros_like(copy)
        post_backward(*arguments)

    group.post_backward = fill_first


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def start_sum(tensor: Tensor, group: str, parts: int) -> Tensor:
    """With several `parts`, each rank gets only its own rows. An operator can be given a group only by its name."""
    if parts > 1:
        return torch.ops._c10d_functional.reduce_scatter_tensor(tensor, "sum", parts, group)
    return torch.ops._c10d_functional.all_reduce_(tensor, "sum", group)


def finish_sum(started: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(started)


def mark_working_copies(unit: Any, _: object) -> None:
    """A forward pre-hook for a unit of FSDP2, which the next two functions need.

    A backward pass may be handed any alias of a weight, so the mark is on its storage.
    """
    group = unit._get_fsdp_state()._fsdp_param_group
    for record in group.fsdp_params if group else ():
        record.unsharded_param.untyped_storage().fsdp_record = weakref.ref(record)


def working_copy(weight: Tensor) -> nn.Parameter:
    """The parameter whose gradient FSDP2 takes."""
    return _record(weight).unsharded_param


def accumulated_gradient(weight: Tensor) -> Tensor | None:
    """FSDP2's wider sum of the step's earlier gradients, if it has not reduced them."""
    is_marked = hasattr(weight.untyped_storage(), "fsdp_record")  # A cast of a weight is not.
    return _record(weight).unsharded_accumulated_grad if is_marked else None


def _record(weight: Any) -> Any:
    return weight.untyped_storage().fsdp_record()
