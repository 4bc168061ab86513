"""Every use that this package makes of torch's private names. They are why the requirement has an upper bound."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    dropout: float,
    causal: bool,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """Runs variable-length flash attention on [tokens, heads, width]. Torch's public wrapper has no dropout."""
    flash = torch.ops.aten._flash_attention_forward
    reach = (
        {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1} if window else {}
    )
    return flash(query, key, value, *starts, *longest, dropout, causal, False, scale=scale, **reach)[0]


def mark_rows_dynamic(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Does what `F.linear` does, without gradients. The public way to oneDNN first copies each operand."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def is_inside_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def tensor_rebuilder() -> Callable[..., Any]:
    """Returns the function that `torch.save` names for each tensor."""
    return torch._utils._rebuild_tensor_v2
