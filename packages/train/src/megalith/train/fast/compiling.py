"""Compiles a model block by block."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megalith.models import Model

# Blocks share their code, and so one budget of graphs: for each kind of block, mask and mode.
_VARIANTS = 64


def compile_blocks(model: Model, backend: str, *, lengths_vary: bool) -> None:
    """With `lengths_vary`, the first graph already takes any length; otherwise it is tuned to one shape."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)
    for block in model.blocks():
        # Hooks stay outside the graph. Ours follows FSDP2's, which swaps the inputs for unmarked views.
        block.forward = torch.compile(block.forward, backend=backend)
        if lengths_vary:
            block.register_forward_pre_hook(_mark_lengths)


def _mark_lengths(_: nn.Module, arguments: tuple[Any, ...]) -> None:
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, Tensor):
            torch._dynamo.maybe_mark_dynamic(leaf, _length_dims(leaf))


def _length_dims(tensor: Tensor) -> list[int]:
    """Masks are [batch, heads, queries, keys] or [batch, length]; all else has a row for each token."""
    if tensor.dim() == 4:
        return [2, 3]
    return [1] if tensor.dtype == torch.bool else [0]
