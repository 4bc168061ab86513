"""The logits of a chunk of rows, kept from the softmax's forward pass until their gradients have been taken."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .devices import Linear, add_product
from .logits import Operands, Softmax, logits_at, soft_capped
from .torch_internals import mark_rows_dynamic

# A CPU cuts a chunk into tiles that stay in its cache.
CPU_TILE_COLUMNS = 512
# Tensor cores want aligned sizes, so a GPU takes the columns past a multiple of this in a tile of their own.
GPU_COLUMN_MULTIPLE = 64

_LOG2_E = math.log2(math.e)
# Well short of fp32's 2**128, since the powers are yet to be multiplied by weights and summed.
_LARGEST_TOTAL = 2.0**90


class Gradients(NamedTuple):
    """The fp32 sums that a chunk adds its gradients to. A frozen parameter has None."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None


def column_tiles(operands: Operands) -> list[slice]:
    """Returns the runs of columns in which a chunk's logits are computed."""
    columns = len(operands.weight)
    aligned = columns - columns % GPU_COLUMN_MULTIPLE or columns
    width = aligned if operands.hidden.is_cuda else CPU_TILE_COLUMNS * torch.get_num_threads()
    return [slice(start, start + width) for start in range(0, columns, width)]


def add_tile_gradients(
    gradients: Gradients,
    operands: Operands,
    columns: slice,
    grad_logits: Tensor,
    linear: Linear | None,
    is_first: bool,
) -> None:
    """Backpropagates one tile's `grad_logits` through the projection. The first chunk overwrites the weight's sum."""
    hidden, weight, _ = operands
    if gradients.bias is not None:
        gradients.bias[columns].add_(grad_logits.sum(0, dtype=torch.float32))
    grad_logits = grad_logits.to(hidden.dtype)
    add_product(gradients.hidden, grad_logits, weight[columns], linear=linear)
    if gradients.weight is not None:
        add_product(gradients.weight[columns], grad_logits.T, hidden, 0 if is_first else 1, linear)


class TiledChunk:
    """Computes a chunk's logits on any device and in any dtype.

    `labels` are [rows, 1], and -1 where none of these columns is the label. The attributes `log_total`, which is
    the log-sum-exp of these columns, and `label_logit` are [rows, 1], in fp32.
    """

    def __init__(self, operands: Operands, labels: Tensor, softmax: Softmax) -> None:
        self._operands, self._linear = operands, softmax.linear_for(operands)
        self._tiles: list[tuple[slice, _Tile | _CompiledTile]] = []
        for columns in column_tiles(operands):
            logits, own = (self._linear or F.linear)(*operands.of_columns(columns)), labels - columns.start
            # A narrower last tile is not worth a graph of its own.
            is_wide = columns.start == 0 or columns.stop <= len(operands.weight)
            kind = _CompiledTile if softmax.compile_backend and softmax.in_fp32 and is_wide else _Tile
            self._tiles.append((columns, kind(logits, own, softmax)))
        self.log_total = torch.stack([tile.log_total for _, tile in self._tiles]).logsumexp(0)
        self.label_logit = torch.stack([tile.label_logit for _, tile in self._tiles]).sum(0)

    def add_gradients(
        self, gradients: Gradients, log_total: Tensor, scales: Tensor, label_scales: Tensor, *, is_first: bool
    ) -> None:
        """Adds the gradients of scales x log_total - label_scales x label logit, and frees the logits.

        All three are [rows, 1], and `log_total` is over the whole vocabulary.
        With `is_first`, the weight's gradient has no values yet.
        """
        while self._tiles:
            columns, tile = self._tiles.pop()
            grad_logits = tile.grad_logits(log_total, scales, label_scales)
            del tile  # Its logits can go before the products are made.
            add_tile_gradients(gradients, self._operands, columns, grad_logits, self._linear, is_first)


class Fp32CpuChunk:
    """Has the interface of `TiledChunk`, and makes three passes over the logits where that makes six.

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
        """Returns each row's sum of exp(logit - shift), taken in base 2, which a CPU does twice as fast."""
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
        """Adds the gradients as `TiledChunk.add_gradients` does, from the exponentials that forward kept."""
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
        """Cuts [columns, width] into views of [threads, tile, width], and one of [1, the rest, width]."""
        parts = by_column.split(self._threads * CPU_TILE_COLUMNS)
        return [
            part.unflatten(0, (-1, CPU_TILE_COLUMNS if len(part) % CPU_TILE_COLUMNS == 0 else len(part)))
            for part in parts
        ]


class _Tile:
    """Holds some columns of a chunk's logits. `labels` [rows, 1] count from its first column, and may lie outside."""

    def __init__(self, logits: Tensor, labels: Tensor, softmax: Softmax) -> None:
        self._tanh = None
        if softmax.cap:
            self._tanh = logits.float().div_(softmax.cap).tanh_()
            logits = self._tanh * softmax.cap
        self._column = labels.clamp(0, logits.shape[1] - 1)
        self._has_label = self._column == labels
        self.label_logit = logits.gather(1, self._column).where(self._has_label, 0).float()
        logits = logits.float() if softmax.in_fp32 else logits
        self._largest = logits.amax(1, keepdim=True).float()
        # In place, and in base 2, which a CPU does twice as fast.
        self._powers = logits.sub_(self._largest).mul_(_LOG2_E).exp2_().float()
        self.log_total = self._largest + self._powers.sum(1, keepdim=True).log()

    def grad_logits(self, log_total: Tensor, scales: Tensor, label_scales: Tensor) -> Tensor:
        """Returns the gradient of the logits, given each row's log-sum-exp over the whole vocabulary."""
        gradient = self._powers.mul_((self._largest - log_total).exp() * scales)
        gradient.scatter_add_(1, self._column, self._has_label * -label_scales)
        return gradient if self._tanh is None else gradient.addcmul_(gradient, self._tanh.square_(), value=-1)


class _CompiledTile:
    """Does the work of `_Tile` in two compiled kernels, which never write the logits out in fp32."""

    def __init__(self, logits: Tensor, labels: Tensor, softmax: Softmax) -> None:
        self._logits, self._labels, self._softmax = logits, labels, softmax
        totals = compiled(_totals, softmax.compile_backend)
        self.log_total, self.label_logit = totals(logits, labels, softmax.cap)

    def grad_logits(self, log_total: Tensor, scales: Tensor, label_scales: Tensor) -> Tensor:
        gradient = compiled(_grad_logits, self._softmax.compile_backend)
        return gradient(self._logits, self._labels, log_total, scales, label_scales, self._softmax.cap)


@cache
def compiled(function: Callable[..., Any], backend: str | None) -> Callable[..., Any]:
    """Returns the function compiled for tensors with any number of rows, or unchanged if there is no backend."""
    if backend is None:
        return function
    fused = torch.compile(function, backend=backend)

    def with_any_rows(*arguments: Any) -> Any:
        """Calls the compiled function with the number of rows marked dynamic, so that it compiles once."""
        for argument in arguments:
            if isinstance(argument, Tensor):
                mark_rows_dynamic(argument)
        return fused(*arguments)

    return with_any_rows


def _totals(logits: Tensor, labels: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    logits = soft_capped(logits.float(), cap)
    return logits.logsumexp(1, keepdim=True), logits_at(logits, labels)


def _grad_logits(
    logits: Tensor, labels: Tensor, log_total: Tensor, scales: Tensor, label_scales: Tensor, cap: float | None
) -> Tensor:
    """Returns the gradient of `scales` x log-sum-exp - `label_scales` x label logit, through any soft cap."""
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    capped = soft_capped(logits.float(), cap)
    gradient = (capped - log_total).exp() * scales - is_label * label_scales
    return (gradient * (1 - (capped / cap).square()) if cap else gradient).to(logits.dtype)
