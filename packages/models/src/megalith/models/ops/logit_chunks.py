"""The logits of a few rows, kept from the softmax's totals until their gradients have been taken."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .devices import Linear, add_product
from .torch_internals import mark_rows_dynamic

# A CPU cuts a chunk into tiles that stay in its cache.
CPU_TILE_COLUMNS = 512
# Tensor cores want aligned sizes, so a GPU takes the columns past a multiple of this in a tile of their own.
GPU_COLUMN_MULTIPLE = 64

_LOG2_E = math.log2(math.e)
# Well short of fp32's 2**128, since the powers are yet to be multiplied by weights and summed.
_LARGEST_TOTAL = 2.0**90


class Operands(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


class Gradients(NamedTuple):
    """None for what is frozen."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None


class TiledChunk:
    """For any device and type. `labels` are [rows, 1], and -1 where none of these columns is the label.

    `log_total` and `label_logit` are [rows, 1], in fp32.
    """

    def __init__(
        self,
        operands: Operands,
        labels: Tensor,
        in_fp32: bool,
        backend: str | None,
        cap: float | None,
        linear: Linear | None,
    ) -> None:
        self._operands = hidden, weight, bias = operands
        self._linear = linear
        aligned = len(weight) - len(weight) % GPU_COLUMN_MULTIPLE or len(weight)
        width = aligned if hidden.is_cuda else CPU_TILE_COLUMNS * torch.get_num_threads()
        self._tiles: list[tuple[slice, _Tile | _CompiledTile]] = []
        for start in range(0, len(weight), width):
            columns = slice(start, start + width)
            logits = (linear or F.linear)(hidden, weight[columns], None if bias is None else bias[columns])
            # A narrower tile is not worth a graph of its own.
            if backend and in_fp32 and (start == 0 or logits.shape[1] == width):
                self._tiles.append((columns, _CompiledTile(logits, labels - start, backend, cap)))
            else:
                self._tiles.append((columns, _Tile(logits, labels - start, in_fp32, cap)))
        self.log_total = torch.stack([tile.log_total for _, tile in self._tiles]).logsumexp(0)
        self.label_logit = torch.stack([tile.label_logit for _, tile in self._tiles]).sum(0)

    def add_gradients(
        self, gradients: Gradients, log_total: Tensor, scales: Tensor, label_scales: Tensor, *, is_first: bool
    ) -> None:
        """Takes each row's log-sum-exp over the whole vocabulary, and the loss's factors on that and on the label.

        With `is_first`, the weight's gradient has no values yet.
        """
        hidden, weight, _ = self._operands
        while self._tiles:
            columns, tile = self._tiles.pop()
            errors = tile.errors(log_total, scales, label_scales)
            del tile  # Its logits can go before the products are made.
            if gradients.bias is not None:
                gradients.bias[columns].add_(errors.sum(0, dtype=torch.float32))
            errors = errors.to(hidden.dtype)
            add_product(gradients.hidden, errors, weight[columns], linear=self._linear)
            if gradients.weight is not None:
                add_product(gradients.weight[columns], errors.T, hidden, 0 if is_first else 1, self._linear)


class Fp32CpuChunk:
    """The same, with three passes over the logits where that has six. Each thread has tiles of its own.

    A softmax may subtract any number from a row. The label's logit is known beforehand, so nothing looks for the
    largest one unless the powers overflow. They are never normalised: the far smaller hidden states are.
    """

    def __init__(self, operands: Operands, labels: Tensor, needs_gradients: bool) -> None:
        self._operands = hidden, weight, bias = operands
        self._columns, self._has_label = labels[:, 0].clamp(min=0), labels >= 0
        self._needs_gradients, self._threads = needs_gradients, torch.get_num_threads()
        self._label_weights = weight[self._columns]
        self._shift = (hidden * self._label_weights).sum(1, keepdim=True)
        if bias is not None:
            self._shift += bias[self._columns, None]
        self.label_logit = self._shift * self._has_label
        total = self._raise_powers()
        if total.max() > _LARGEST_TOTAL:
            self._powers.clear()
            self._shift = F.linear(*operands).amax(1, keepdim=True)
            total = self._raise_powers()
        # The shift is one of the row's logits, so only rounding can bring the total below 1.
        self.log_total = self._shift + total.clamp(min=1).log()

    def _raise_powers(self) -> Tensor:
        """Each row's sum of exp(logit - shift), taken in base 2, which a CPU does twice as fast."""
        hidden, weight, bias = self._operands
        hidden, shift = (hidden * _LOG2_E).T.expand(self._threads, -1, -1), self._shift.T * _LOG2_E
        biases = None if bias is None else self._tiles(bias[:, None] * _LOG2_E)
        self._powers: list[Tensor] = []
        self._weighted = hidden.new_zeros(self._threads, *self._operands.hidden.shape)
        total = torch.zeros_like(shift)
        for number, weights in enumerate(self._tiles(weight)):
            powers = torch.bmm(weights, hidden[: len(weights)])
            if biases is not None:
                powers += biases[number]
            total += powers.sub_(shift).exp2_().sum(1).sum(0)
            if self._needs_gradients:
                self._weighted[: len(weights)].baddbmm_(powers.mT, weights)
                self._powers.append(powers)
        return total.T

    def add_gradients(
        self, gradients: Gradients, log_total: Tensor, scales: Tensor, label_scales: Tensor, *, is_first: bool
    ) -> None:
        hidden, products = self._operands.hidden, []
        factors, at_label = (self._shift - log_total).exp() * scales, self._has_label * -label_scales
        gradients.hidden.add_(self._weighted.sum(0) * factors + self._label_weights * at_label)
        if gradients.weight is not None:
            if is_first:
                gradients.weight.zero_()
            gradients.weight.index_add_(0, self._columns, hidden * at_label)
            products.append((self._tiles(gradients.weight), hidden * factors))
        if gradients.bias is not None:
            gradients.bias.index_add_(0, self._columns, at_label[:, 0])
            products.append((self._tiles(gradients.bias[:, None]), factors))
        while self._powers:
            powers = self._powers.pop()
            for sums, right in products:
                sums.pop().baddbmm_(powers, right.expand(len(powers), -1, -1))

    def _tiles(self, by_column: Tensor) -> list[Tensor]:
        """[columns, width] as views of [threads, tile, width], and one of [1, the rest, width]."""
        parts = by_column.split(self._threads * CPU_TILE_COLUMNS)
        return [
            part.unflatten(0, (-1, CPU_TILE_COLUMNS if len(part) % CPU_TILE_COLUMNS == 0 else len(part)))
            for part in parts
        ]


class _Tile:
    """Some columns of a chunk's logits. `labels` [rows, 1] count from its first column, and may lie outside."""

    def __init__(self, logits: Tensor, labels: Tensor, in_fp32: bool, cap: float | None) -> None:
        self._tanh = logits.float().div_(cap).tanh_() if cap else None
        if self._tanh is not None and cap:
            logits = self._tanh * cap
        self._column = labels.clamp(0, logits.shape[1] - 1)
        self._has_label = self._column == labels
        self.label_logit = logits.gather(1, self._column).where(self._has_label, 0).float()
        logits = logits.float() if in_fp32 else logits
        self._largest = logits.amax(1, keepdim=True).float()
        # In place, and in base 2, which a CPU does twice as fast.
        self._powers = logits.sub_(self._largest).mul_(_LOG2_E).exp2_().float()
        self.log_total = self._largest + self._powers.sum(1, keepdim=True).log()

    def errors(self, log_total: Tensor, scales: Tensor, label_scales: Tensor) -> Tensor:
        """The gradient of the logits, given each row's log-sum-exp over the whole vocabulary."""
        errors = self._powers.mul_((self._largest - log_total).exp() * scales)
        errors.scatter_add_(1, self._column, self._has_label * -label_scales)
        return errors if self._tanh is None else errors.addcmul_(errors, self._tanh.square_(), value=-1)


class _CompiledTile:
    """The same, in two kernels that never write the logits out in fp32."""

    def __init__(self, logits: Tensor, labels: Tensor, backend: str, cap: float | None) -> None:
        self._logits, self._labels, self._backend, self._cap = logits, labels, backend, cap
        self.log_total, self.label_logit = _compiled(_totals, backend, cap)(logits, labels)

    def errors(self, log_total: Tensor, scales: Tensor, label_scales: Tensor) -> Tensor:
        errors = _compiled(_errors, self._backend, self._cap)
        return errors(self._logits, self._labels, log_total, scales, label_scales)


@cache
def _compiled(function: Callable[..., Any], backend: str, cap: float | None) -> Callable[..., Any]:
    compiled = torch.compile(function, backend=backend)

    def with_any_rows(*tensors: Tensor) -> Any:
        for tensor in tensors:
            mark_rows_dynamic(tensor)
        return compiled(*tensors, cap)

    return with_any_rows


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return cap * (logits / cap).tanh() if cap else logits


def _totals(logits: Tensor, labels: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    column, logits = labels.clamp(0, logits.shape[1] - 1), soft_capped(logits.float(), cap)
    return logits.logsumexp(1, keepdim=True), logits.gather(1, column).where(column == labels, 0)


def _errors(
    logits: Tensor, labels: Tensor, log_total: Tensor, scales: Tensor, label_scales: Tensor, cap: float | None
) -> Tensor:
    is_label, capped = (
        torch.arange(logits.shape[1], device=logits.device) == labels,
        soft_capped(logits.float(), cap),
    )
    errors = (capped - log_total).exp() * scales - is_label * label_scales
    return (errors * (1 - (capped / cap).square()) if cap else errors).to(logits.dtype)
