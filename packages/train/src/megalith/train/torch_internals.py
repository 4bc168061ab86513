"""Every use that this package makes of torch's private names. They are why the requirement has an upper bound."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    return tree_map_only(Tensor, change, nest)


def map_leaves(change: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool]) -> Any:
    return tree_map(change, nest, is_leaf=is_leaf)


def share_contents(module: nn.Module, owner: nn.Module) -> None:
    """Makes `module` share the parameters, buffers and submodules of `owner`, including any that are added later."""
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(module)[name] = vars(owner)[name]


def mark_dynamic(tensor: Tensor, dims: list[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dims)


def recomputing_from_the_default_generator() -> AbstractContextManager[object]:
    """Returns a context in which compiled dropout is recomputed from the default random generator.

    Otherwise it has generators of its own, which seeding a step does not reach.
    """
    from torch._functorch import config

    return config.patch(graphsafe_rng_functionalization=False)
