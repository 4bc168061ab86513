"""The vocabulary projection, fused with cross-entropy so that the full logits never exist."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from .config import TransformerConfig
from .errors import ModelError

# Logits alive at once. The CPU's share stays small enough for the allocator to reuse its memory.
CPU_CHUNK_ELEMENTS = 2**22
GPU_CHUNK_ELEMENTS = 2**27
MIN_CHUNK_ROWS = 128
GPU_COLUMN_MULTIPLE = 64


def vocab_size(config: TransformerConfig) -> int:
    if config.vocab_size is None:
        raise ModelError("vocab_size is not set; give the model's config the size of its tokenizer")
    return config.vocab_size


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a linear layer would work in."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


class VocabularyHead(nn.Module):
    """Owns its matrix, or is handed the embedding's at each call, so that no parameter has two names."""

    def __init__(self, config: TransformerConfig, *, bias: bool) -> None:
        super().__init__()
        rows = vocab_size(config)
        self.weight = None if config.tie_embeddings else nn.Parameter(torch.empty(rows, config.hidden_size))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None

    def forward(self, hidden: Tensor, embedding: Tensor, labels: Tensor | None = None) -> Tensor:
        """The logits of [tokens, hidden], or, given a label for each token, their summed loss in fp32."""
        weight = embedding if self.weight is None else self.weight
        if labels is None:
            return F.linear(hidden, weight, self.bias)
        multiple = GPU_COLUMN_MULTIPLE if hidden.is_cuda else 1
        return linear_cross_entropy(hidden, weight, self.bias, labels, column_multiple=multiple)


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *, column_multiple: int = 1
) -> Tensor:
    """cross_entropy(linear(hidden, weight, bias), labels, reduction="sum"), a few rows at a time.

    Tensor cores want aligned sizes, so columns can be added. A bias of -inf keeps them out of the softmax.
    """
    if padding := -len(weight) % column_multiple:
        bias = F.pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, padding), value=-torch.inf)
        weight = F.pad(weight, (0, 0, 0, padding))
    hidden = hidden.to(compute_dtype(weight))
    if torch.is_grad_enabled():
        return _LinearCrossEntropy.apply(hidden, weight, bias, labels)
    return _sweep(hidden, weight, bias, labels, gradients=False)[0]


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients while each chunk of logits is at hand, and scales them in the backward pass.

    In fp16 they could underflow or overflow without the loss scale, so there the chunks are computed again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels)
        loss, ctx.gradients = _sweep(hidden, weight, bias, labels, gradients=hidden.dtype != torch.float16)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        gradients, ctx.gradients = ctx.gradients, None
        if gradients:
            torch._foreach_mul_(gradients, scale)
        else:
            _, gradients = _sweep(hidden, weight, bias, labels, gradients=True, scale=scale)
        return gradients[0], gradients[1], None if bias is None else gradients[2], None


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    gradients: bool,
    scale: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The loss and, if asked, the gradients of hidden, weight and bias, summed over the chunks in fp32."""
    dtype = hidden.dtype
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    loss = hidden.new_zeros((), dtype=torch.float32)
    shapes = (hidden.shape, weight.shape, weight.shape[:1]) if gradients else ()
    sums = [loss.new_zeros(shape) for shape in shapes]
    elements = GPU_CHUNK_ELEMENTS if hidden.is_cuda else CPU_CHUNK_ELEMENTS
    step = max(elements // len(weight), MIN_CHUNK_ROWS)
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), step):
            rows, targets = hidden[start : start + step], labels[start : start + step, None]
            log_probs = F.linear(rows, weight, bias).log_softmax(-1, dtype=torch.float32)
            loss -= log_probs.gather(1, targets).sum()
            if not gradients:
                continue
            errors = log_probs.exp_().scatter_add_(1, targets, loss.new_full(targets.shape, -1))
            if scale is not None:
                errors *= scale
            if bias is not None:
                sums[2] += errors.sum(0)
            errors = errors.to(dtype)
            sums[0][start : start + step] = errors @ weight
            if dtype == torch.float32:
                sums[1].addmm_(errors.T, rows)
            else:
                sums[1] += errors.T @ rows
    return loss, sums
