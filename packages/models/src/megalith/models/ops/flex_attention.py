"""FlexAttention over packed tokens: the one fused kernel that takes a bias and skips the padding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK = 128


class _Reach(NamedTuple):
    """The blocks that each block meets: the first `counts` [blocks] of its `indices` [1, 1, blocks, others]."""

    counts: Tensor
    indices: Tensor

    @classmethod
    def of(cls, meets: Tensor) -> "_Reach":
        """Each row of `meets` has one unbroken run of ones."""
        others = meets.shape[1]
        indices = (meets.argmax(1, keepdim=True) + torch.arange(others, device=meets.device)) % others
        return cls(meets.sum(1).int(), indices.int()[None, None])


class FlexPlan(NamedTuple):
    """Made once for all blocks, without waiting for the device."""

    first_key: Tensor
    """[queries]: each sees the keys from this one up to its `end_key`."""
    end_key: Tensor
    places: Tensor
    """[queries], counted from the start of each one's span."""
    keys: _Reach
    queries: _Reach
    """For the backward pass."""

    @classmethod
    def of(
        cls,
        query_starts: Tensor,
        key_starts: Tensor,
        queries: int,
        keys: int,
        causal: bool,
        window: int | None = None,
    ) -> "FlexPlan":
        rows = torch.arange(queries, dtype=torch.int32, device=query_starts.device)
        span = torch.bucketize(rows, query_starts, right=True) - 1
        first_key, end_key = key_starts[span], rows + 1 if causal else key_starts[span + 1]
        first_key = first_key.maximum(end_key - window) if window else first_key
        lowest = first_key[::BLOCK, None]
        highest = end_key[(rows[::BLOCK] + BLOCK - 1).clamp(max=queries - 1), None]
        edges = torch.arange(0, keys, BLOCK, device=rows.device)
        # A further, empty block each way, since the compiler makes a graph of its own for a size of 1.
        meets = F.pad(((lowest < edges + BLOCK) & (edges < highest)).int(), (0, 1, 0, 1))
        return cls(first_key, end_key, rows - query_starts[span], _Reach.of(meets), _Reach.of(meets.T))


def flex_product(
    query: Tensor, key: Tensor, value: Tensor, plan: FlexPlan, bias: Tensor | None, scale: float, rate: float
) -> Tensor:
    """Takes and returns [tokens, heads, head size]. `bias` is [1, heads, length, length], for self-attention.

    It must run compiled: otherwise it scores every pair of tokens.
    """
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

    first_key, end_key, places = plan.first_key, plan.end_key, plan.places
    mask = BlockMask(
        (query.shape[0], key.shape[0]),
        *(plan.keys.counts[None, None], plan.keys.indices, None, None),
        *(plan.queries.counts[None, None], plan.queries.indices, None, None),
        (BLOCK, BLOCK),
        lambda _, head, q, k: (first_key[q] <= k) & (k < end_key[q]),
    )
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))

    def biased(score: Tensor, _: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        # By place, not by distance, so that the gradient's atomic additions seldom meet.
        return score if bias is None else score + bias[0, head, places[q], places[k]]

    def attend(score_mod: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        mixed, extras = flex_attention(
            query,
            key,
            value,
            score_mod,
            mask,
            scale,
            query.shape[1] != key.shape[1],
            kernel_options=_kernel_options(query),
            return_aux=AuxRequest(lse=True),
        )
        assert extras.lse is not None
        return mixed[0].transpose(0, 1), extras.lse[0].T[..., None]

    mixed, log_total = attend(biased)
    if not rate:
        return mixed

    # The kernel has no dropout. So attend to the kept keys alone, and scale by their share of the softmax.
    # The product of two random odd numbers, wrapped to 32 bits, is a draw for each pair.
    by_query, by_key = (
        torch.randint(-(2**31), 2**31, (query.shape[1], part.shape[2]), device=query.device).int() | 1
        for part in (query, key)
    )
    threshold = int(rate * 2**32) - 2**31

    def thinned(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        is_kept = by_query[head, q] * by_key[head, k] >= threshold
        return torch.where(is_kept, biased(score, batch, head, q, k), -torch.inf)

    kept, log_kept = attend(thinned)
    # Inductor cannot differentiate a call of which only the log-sum-exp is used, hence the zero.
    return (kept * ((log_kept - log_total).exp() / (1 - rate)) + 0 * mixed).to(kept.dtype)


def _kernel_options(query: Tensor) -> Any:
    """The same kernel for any number of queries. Torch's tiles for narrow heads would spill their registers."""
    is_narrow = query.element_size() == 2 and query.shape[-1] <= 64
    tiles = {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64, "fwd_num_warps": 8} if is_narrow else {}
    return {"BACKEND": "TRITON", **tiles}
