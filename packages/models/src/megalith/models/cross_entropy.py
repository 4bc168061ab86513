"""Projection and cross-entropy in one, a few rows at a time, so that the full logits never exist."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from .layers import compute_dtype

# Logits exist for one chunk of rows at a time. A CPU cuts the chunk into tiles that stay in its cache.
CPU_CHUNK_ROWS = 512
CPU_TILE_COLUMNS = 1024
GPU_CHUNK_ROWS = 4096

_LOG2_E = math.log2(math.e)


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


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax | None = None,
    *,
    column_multiple: int = 1,
) -> Tensor:
    """cross_entropy(linear(hidden, weight, bias), labels, reduction="sum").

    A label of -1 counts for nothing.
    Tensor cores want aligned sizes, so columns can be added. A bias of -inf keeps them out of the softmax.
    """
    if padding := -len(weight) % column_multiple:
        bias = F.pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, padding), value=-torch.inf)
        weight = F.pad(weight, (0, 0, 0, padding))
    hidden, softmax = hidden.to(compute_dtype(weight)), softmax or Softmax()
    if torch.is_grad_enabled():
        return _LinearCrossEntropy.apply(hidden, weight, bias, labels, softmax)
    return _sweep(hidden, weight, bias, labels, softmax)[0]


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients while each chunk of logits is at hand, and scales them in the backward pass.

    In fp16 they could underflow or overflow without the loss scale, so there the chunks are computed again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, softmax: Softmax
    ) -> Tensor:
        ctx.softmax = softmax
        ctx.save_for_backward(hidden, weight, bias, labels)
        scale = None if hidden.dtype == torch.float16 else 1.0
        loss, ctx.gradients = _sweep(hidden, weight, bias, labels, softmax, scale)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        gradients, ctx.gradients = ctx.gradients, None
        if gradients:
            torch._foreach_mul_(gradients, scale)
        else:
            _, gradients = _sweep(hidden, weight, bias, labels, ctx.softmax, scale)
        return gradients[0], gradients[1], None if bias is None else gradients[2], None, None


class _Tile:
    """Some columns of a chunk's logits. `labels` [rows, 1] count from its first column, and may lie outside."""

    def __init__(self, logits: Tensor, labels: Tensor, in_fp32: bool) -> None:
        self._column = labels.clamp(0, logits.shape[1] - 1)
        self._has_label = self._column == labels
        self.label_logit = logits.gather(1, self._column).where(self._has_label, 0).float()
        logits = logits.float() if in_fp32 else logits
        self._largest = logits.amax(1, keepdim=True).float()
        # In place, and in base 2, which a CPU does twice as fast.
        self._powers = logits.sub_(self._largest).mul_(_LOG2_E).exp2_().float()
        self.log_total = self._largest + self._powers.sum(1, keepdim=True).log()

    def errors(self, log_total: Tensor, scales: Tensor) -> Tensor:
        """The gradient of the logits, given each row's log-sum-exp over the whole vocabulary."""
        errors = self._powers.mul_((self._largest - log_total).exp() * scales)
        return errors.scatter_add_(1, self._column, self._has_label * -scales)


class _CompiledTile:
    """The same, in two kernels that never write the logits out in fp32."""

    def __init__(self, logits: Tensor, labels: Tensor, backend: str) -> None:
        self._logits, self._labels, self._backend = logits, labels, backend
        self.log_total, self.label_logit = _compiled(_totals, backend)(logits, labels)

    def errors(self, log_total: Tensor, scales: Tensor) -> Tensor:
        return _compiled(_errors, self._backend)(self._logits, self._labels, log_total, scales)


@cache
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    compiled = torch.compile(function, backend=backend)

    def with_any_rows(*tensors: Tensor) -> Any:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*tensors)

    return with_any_rows


def _totals(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    column = labels.clamp(0, logits.shape[1] - 1)
    label_logit = logits.gather(1, column).where(column == labels, 0)
    return logits.float().logsumexp(1, keepdim=True), label_logit.float()


def _errors(logits: Tensor, labels: Tensor, log_total: Tensor, scales: Tensor) -> Tensor:
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    return (((logits.float() - log_total).exp() - is_label.float()) * scales).to(logits.dtype)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax,
    scale: Tensor | float | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The loss and, given a scale, the scaled gradients of hidden, weight and bias; all in fp32."""
    trains_bias = bias is not None and bias.requires_grad
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    loss = hidden.new_zeros((), dtype=torch.float32)
    shapes = () if scale is None else (hidden.shape, weight.shape, weight.shape[:1])
    gradients = [loss.new_zeros(shape) for shape in shapes]
    height, width = (GPU_CHUNK_ROWS, len(weight)) if hidden.is_cuda else (CPU_CHUNK_ROWS, CPU_TILE_COLUMNS)
    counts = (labels >= 0).float()[:, None]
    if softmax.part:
        places, is_here = softmax.part.localise(labels)
        labels = places.where(is_here, -1)

    def tile(rows: slice, columns: slice) -> _Tile | _CompiledTile:
        logits = F.linear(hidden[rows], weight[columns], None if bias is None else bias[columns])
        offsets = labels[rows, None] - columns.start
        if softmax.compile_backend and softmax.in_fp32:
            return _CompiledTile(logits, offsets, softmax.compile_backend)
        return _Tile(logits, offsets, softmax.in_fp32)

    parts = _slices(len(weight), width)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in _slices(len(hidden), height):
            tiles = [tile(rows, columns) for columns in parts]
            log_total = torch.stack([tile.log_total for tile in tiles]).logsumexp(0)
            label_logit = torch.stack([tile.label_logit for tile in tiles]).sum(0)
            if softmax.part:
                log_total, label_logit = softmax.part.combine(log_total, label_logit)
            loss += ((log_total - label_logit) * counts[rows]).sum()
            if scale is None:
                continue
            scales = counts[rows] * scale
            for columns in reversed(parts):
                errors = tiles.pop().errors(log_total, scales)
                if trains_bias:
                    gradients[2][columns].add_(errors.sum(0, dtype=torch.float32))
                errors = errors.to(hidden.dtype)
                _add_product(gradients[0][rows], errors, weight[columns])
                _add_product(gradients[1][columns], errors.T, hidden[rows])
    return loss, gradients


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
