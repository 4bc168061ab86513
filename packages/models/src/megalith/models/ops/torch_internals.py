"""Every use that this package makes of torch's private names. They are why the requirement has an upper bound."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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


@contextmanager
def guarding_capture(pool: Any, draws: bool) -> Iterator[None]:
    """Surrounds the recording of a CUDA graph on the current GPU, so that neither success nor failure harms later work.

    A capture that CUDA has rejected leaves torch's generator and allocator believing that it goes on. So the generator
    then gets a copy of its earlier state. Work that never `draws` is recorded on that copy instead, which keeps the
    state that other graphs read out of it.
    """
    index = torch.cuda.current_device()
    generator = torch.cuda.default_generators[index]
    own, copy = generator.graphsafe_get_state(), generator.clone_state()
    generator.graphsafe_set_state(own if draws else copy)
    # A cuBLAS workspace lives on, so it must not be one that a graph refers to, or lie in a graph's pool.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    except Exception:
        own = copy if draws else own
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(index, pool)
        raise
    finally:
        generator.graphsafe_set_state(own)
        torch._C._cuda_clearCublasWorkspaces()
