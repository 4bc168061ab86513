"""The vocabulary projection, fused with cross-entropy so that the full logits never exist."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from .config import TransformerConfig
from .errors import ModelError

# Logits exist for one chunk of rows at a time. A CPU cuts the chunk into tiles that stay in its cache.
CPU_CHUNK_ROWS = 512
CPU_TILE_COLUMNS = 1024
GPU_CHUNK_ROWS = 4096
GPU_COLUMN_MULTIPLE = 64


def vocab_size(config: TransformerConfig) -> int:
    if config.vocab_size is None:
        raise ModelError("vocab_size is not set; give the model's config the size of its tokenizer")
    return config.vocab_size


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a linear layer would work in."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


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


class VocabularyHead(nn.Module):
    """Owns its matrix, or is handed the embedding's at each call, so that no parameter has two names."""

    def __init__(self, config: TransformerConfig, *, bias: bool) -> None:
        super().__init__()
        rows = vocab_size(config)
        self.weight = None if config.tie_embeddings else nn.Parameter(torch.empty(rows, config.hidden_size))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None
        self.softmax = Softmax()

    def forward(self, hidden: Tensor, embedding: Tensor, labels: Tensor | None = None) -> Tensor:
        """The logits of [tokens, hidden], or, given a label for each token, their summed loss in fp32."""
        weight = embedding if self.weight is None else self.weight
        if labels is None:
            logits = F.linear(hidden, weight, self.bias)
            return self.softmax.part.whole(logits) if self.softmax.part else logits
        multiple = GPU_COLUMN_MULTIPLE if hidden.is_cuda else 1
        return linear_cross_entropy(hidden, weight, self.bias, labels, self.softmax, column_multiple=multiple)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax = Softmax(),
    *,
    column_multiple: int = 1,
) -> Tensor:
    """cross_entropy(linear(hidden, weight, bias), labels, reduction="sum"), a few rows at a time.

    Tensor cores want aligned sizes, so columns can be added. A bias of -inf keeps them out of the softmax.
    """
    if padding := -len(weight) % column_multiple:
        bias = F.pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, padding), value=-torch.inf)
        weight = F.pad(weight, (0, 0, 0, padding))
    hidden = hidden.to(compute_dtype(weight))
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


class _Tile(NamedTuple):
    """Some columns of a chunk's logits. All but the probabilities are [rows, 1]."""

    columns: slice
    probabilities: Tensor
    """The softmax over these columns alone."""
    log_total: Tensor
    label_column: Tensor
    has_label: Tensor
    label_logit: Tensor


def _tile(
    rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, columns: slice, in_fp32: bool
) -> _Tile:
    logits = F.linear(rows, weight[columns], None if bias is None else bias[columns])
    probabilities = logits.softmax(1, dtype=torch.float32 if in_fp32 else None).float()
    # logsumexp, without a second round of exponentials.
    log_total = logits.amax(1, keepdim=True) - probabilities.amax(1, keepdim=True).log()
    offsets = labels[:, None] - columns.start
    column = offsets.clamp(0, logits.shape[1] - 1)
    has_label = column == offsets
    label_logit = logits.gather(1, column).where(has_label, 0)
    return _Tile(columns, probabilities, log_total, column, has_label, label_logit)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax,
    scale: Tensor | float | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The loss and, given a scale, the scaled gradients of hidden, weight and bias; all in fp32."""
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    loss = hidden.new_zeros((), dtype=torch.float32)
    shapes = () if scale is None else (hidden.shape, weight.shape, weight.shape[:1])
    gradients = [loss.new_zeros(shape) for shape in shapes]
    height, width = (GPU_CHUNK_ROWS, len(weight)) if hidden.is_cuda else (CPU_CHUNK_ROWS, CPU_TILE_COLUMNS)
    if softmax.part:
        places, is_here = softmax.part.localise(labels)
        labels = places.where(is_here, -1)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in _slices(len(hidden), height):
            tiles = [
                _tile(hidden[rows], weight, bias, labels[rows], part, softmax.in_fp32)
                for part in _slices(len(weight), width)
            ]
            log_total = torch.stack([tile.log_total for tile in tiles]).logsumexp(0)
            label_logit = torch.stack([tile.label_logit for tile in tiles]).sum(0, dtype=torch.float32)
            if softmax.part:
                log_total, label_logit = softmax.part.combine(log_total, label_logit)
            loss += (log_total - label_logit).sum()
            while tiles and scale is not None:
                tile = tiles.pop()
                errors = tile.probabilities.mul_((tile.log_total - log_total).exp() * scale)
                errors.scatter_add_(1, tile.label_column, tile.has_label.float() * -scale)
                if bias is not None:
                    gradients[2][tile.columns].add_(errors.sum(0))
                errors = errors.to(hidden.dtype)
                _add_product(gradients[0][rows], errors, weight[tile.columns])
                _add_product(gradients[1][tile.columns], errors.T, hidden[rows])
    return loss, gradients


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
