"""Variable-length attention with T5's trained bias or ALiBi, and dropout, as operators around Triton kernels.

Flash attention takes no bias. These are custom operators, so that torch.compile calls them without tracing them.
"""

from typing import Any

import torch
from torch import Tensor

from .padded_attention import AttentionRule
from .sequences import Sequences

BIASED_ATTENTION_MAX_WIDTH = 128
_MOST_SEQUENCES = 65_535  # CUDA's limit on a grid's last axis.


def fits_biased_attention(query: Tensor, sequences: Sequences) -> bool:
    """Returns whether the kernels serve this case. They sum a trained bias's gradient in no fixed order."""
    is_trained = sequences.bias is not None and sequences.bias.requires_grad
    return (
        query.shape[2] <= BIASED_ATTENTION_MAX_WIDTH
        and sequences.query_starts.shape[0] <= _MOST_SEQUENCES
        and not (is_trained and torch.are_deterministic_algorithms_enabled())
    )


def biased_attention(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, rule: AttentionRule
) -> Tensor:
    """Returns attention's output for packed [tokens, heads, width] tensors, without padding them."""
    if sequences.slopes is not None:
        bias = rule.scaled(sequences.slopes, torch.float32).flatten()
    else:
        assert sequences.bias is not None
        bias = rule.scaled(sequences.bias, query.dtype)
    # The seed is drawn on the device, so that a CUDA graph draws a new one at each replay.
    seed = torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=query.device) if rule.dropout else None
    starts, longest = (sequences.query_starts, sequences.key_starts), sequences.keys.real.shape[1]
    settings = float(rule.scale), rule.causal, rule.window or 0, float(rule.dropout)
    return _forward(query, key, value, bias, *starts, seed, longest, *settings)[0]


@torch.library.custom_op("megalith::biased_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    seed: Tensor | None,
    longest: int,
    scale: float,
    causal: bool,
    window: int,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output and each query's log-sum-exp. `bias` is [1, heads, longest, longest], or [heads] slopes."""
    from . import biased_attention_kernels as kernels

    output, log_totals = _forward_results(query)
    problem = kernels.Problem(
        query, key, value, bias, query_starts, key_starts, seed, longest, scale, causal, window, dropout
    )
    problem.launch(kernels.forward, output, log_totals)
    return output, log_totals


@_forward.register_fake
def _forward_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


@torch.library.custom_op("megalith::biased_attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    output: Tensor,
    log_totals: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    seed: Tensor | None,
    longest: int,
    scale: float,
    causal: bool,
    window: int,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of the query, the key, the value and the bias. Keys get one for each query head."""
    from . import biased_attention_kernels as kernels

    gradients = _backward_results(grad_output, output, log_totals, query, key, value, bias)
    grad_query, grad_key, grad_value, grad_bias = gradients
    problem = kernels.Problem(
        query, key, value, bias, query_starts, key_starts, seed, longest, scale, causal, window, dropout
    )
    shared = grad_output.contiguous(), log_totals.contiguous(), log_totals.new_empty(log_totals.shape)
    problem.launch(kernels.backward_queries, *shared, output.contiguous(), grad_query, grad_bias.zero_())
    problem.launch(kernels.backward_keys, *shared, grad_key, grad_value)
    return gradients


@_backward.register_fake
def _backward_results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Allocates the gradients of the query, key, value and bias. Those of keys and values have every query head."""
    query, key, _, bias = arguments[3:7]
    by_key = key.shape[0], *query.shape[1:]
    grad_bias = bias.new_empty(bias.shape, dtype=torch.float32)
    return query.new_empty(query.shape), key.new_empty(by_key), key.new_empty(by_key), grad_bias


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = inputs[7:]
    ctx.save_for_backward(*output, *inputs[:7])


def _differentiate(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    """Returns the operator's gradients for autograd. Those of shared key and value heads are summed."""
    saved = ctx.saved_tensors
    key, bias = saved[3], saved[5]
    grad_query, grad_key, grad_value, grad_bias = _backward(grad_output, *saved, *ctx.settings)
    if grad_key.shape[1] != key.shape[1]:
        grad_key, grad_value = (
            each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (grad_key, grad_value)
        )
    return (
        grad_query,
        grad_key,
        grad_value,
        grad_bias.to(bias.dtype) if bias.dim() == 4 else None,
        *[None] * 8,
    )


_forward.register_autograd(_differentiate, setup_context=_save)
