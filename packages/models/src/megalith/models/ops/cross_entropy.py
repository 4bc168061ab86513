"""Projection and cross-entropy in one, a few rows at a time, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .devices import Linear, RunningSum, compute_dtype, is_free_to_read
from .logit_chunks import Fp32CpuChunk, Gradients, Operands, TiledChunk

# Logits exist for one chunk of rows at a time.
CPU_CHUNK_ROWS = 512
GPU_CHUNK_ROWS = 4096


class VocabularyPart(Protocol):
    """Stands in for the rest of the vocabulary, when a head holds only some of its rows."""

    def localise(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's place in this part, and whether it has one."""

    def combine(self, log_sums: Tensor, label_logits: Tensor) -> tuple[Tensor, Tensor]:
        """From this part's log-sum-exp and label logit of each row, the whole vocabulary's."""

    def whole(self, logits: Tensor) -> Tensor:
        """[rows, this part] to [rows, vocabulary]."""


class Softmax(NamedTuple):
    """How the loss normalises the logits."""

    part: VocabularyPart | None = None
    in_fp32: bool = True
    compile_backend: str | None = None
    """Fuses the fp32 passes over the logits."""
    cap: float | None = None
    """The logits z become cap x tanh(z / cap)."""
    z_weight: float = 0
    """Of each row's squared log-sum-exp."""
    faster_linear: Callable[[Tensor, Tensor], Linear | None] | None = None
    """Given a chunk's hidden states and the matrix, what should make their products in torch's place."""


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax | None = None,
    running_sum: RunningSum | None = None,
) -> Tensor:
    """cross_entropy(linear(hidden, weight, bias), labels, reduction="sum").

    A label of -1 counts for nothing. With a `z_weight` the result is [2], the cross-entropy and the z-loss, and
    the first carries the gradient of both.
    """
    hidden, softmax = hidden.to(compute_dtype(weight)), softmax or Softmax()
    if torch.is_grad_enabled():
        return _LinearCrossEntropy.apply(hidden, weight, bias, labels, softmax, running_sum)
    return _sweep(hidden, weight, bias, labels, softmax)[0]


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients while each chunk of logits is at hand, and scales them in the backward pass.

    In fp16 they could underflow or overflow without the loss scale, so there the chunks are computed again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        softmax: Softmax,
        running_sum: RunningSum | None,
    ) -> Tensor:
        ctx.softmax, ctx.running_sum = softmax, running_sum
        ctx.save_for_backward(hidden, weight, bias, labels)
        scale = None if hidden.dtype == torch.float16 else 1.0
        loss, ctx.gradients = _sweep(hidden, weight, bias, labels, softmax, scale)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        scale = scale[0] if scale is not None and scale.dim() else scale
        gradients, ctx.gradients = ctx.gradients, None
        if not gradients:
            gradients, scale = _sweep(hidden, weight, bias, labels, ctx.softmax, scale)[1], None
        if not weight.requires_grad:
            weight = None
        elif ctx.running_sum and (total := ctx.running_sum(weight)) is not None:
            # The pass that scales it also adds it.
            total.addcmul_(gradients[1], total.new_ones(()) if scale is None else scale)
            weight = None
        of_hidden, of_weight, of_bias = (
            None if operand is None else _scaled(gradient, scale, operand.dtype)
            for gradient, operand in zip(gradients, (hidden, weight, bias), strict=True)
        )
        return of_hidden, of_weight, of_bias, None, None, None


def _scaled(gradient: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Scales and narrows in one pass."""
    if scale is None:
        return gradient
    result = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, scale, out=result)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax,
    scale: Tensor | float | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The loss and, given a scale, the scaled gradients of hidden, weight and bias; all in fp32."""
    trains_weight, trains_bias = weight.requires_grad, bias is not None and bias.requires_grad
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    loss = hidden.new_zeros((), dtype=torch.float32)
    z_loss, gradients = torch.zeros_like(loss), []
    if scale is not None:
        # The first chunk writes the matrix's gradient, which spares a pass to clear it.
        of_weight = (loss.new_empty if len(hidden) else loss.new_zeros)(weight.shape if trains_weight else 0)
        gradients = [loss.new_zeros(hidden.shape), of_weight, loss.new_zeros(len(weight))]
    height = GPU_CHUNK_ROWS if hidden.is_cuda else CPU_CHUNK_ROWS
    counts = (labels >= 0).float()[:, None]
    if softmax.part:
        places, is_here = softmax.part.localise(labels)
        labels = places.where(is_here, -1)

    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), height):
            rows = slice(start, start + height)
            chunk = _chunk(
                Operands(hidden[rows], weight, bias), labels[rows, None], softmax, scale is not None
            )
            log_total, label_logit = chunk.log_total, chunk.label_logit
            if softmax.part:
                log_total, label_logit = softmax.part.combine(log_total, label_logit)
            loss += ((log_total - label_logit) * counts[rows]).sum()
            if softmax.z_weight:
                z_loss += softmax.z_weight * (log_total.square() * counts[rows]).sum()
            if scale is not None:
                sums = Gradients(
                    gradients[0][rows],
                    gradients[1] if trains_weight else None,
                    gradients[2] if trains_bias else None,
                )
                at_label = counts[rows] * scale
                at_all = at_label * (1 + 2 * softmax.z_weight * log_total) if softmax.z_weight else at_label
                chunk.add_gradients(sums, log_total, at_all, at_label, is_first=start == 0)
            del chunk  # Or two would exist at once.
    return torch.stack([loss, z_loss]) if softmax.z_weight else loss, gradients


def _chunk(
    operands: Operands, labels: Tensor, softmax: Softmax, needs_gradients: bool
) -> TiledChunk | Fp32CpuChunk:
    linear = softmax.faster_linear(operands.hidden, operands.weight) if softmax.faster_linear else None
    if (
        is_free_to_read(operands.hidden)
        and operands.hidden.dtype == torch.float32
        and not (softmax.compile_backend or softmax.cap or linear)
    ):
        return Fp32CpuChunk(operands, labels, needs_gradients)
    return TiledChunk(operands, labels, softmax.in_fp32, softmax.compile_backend, softmax.cap, linear)
