"""Matrix products in FP8 (e4m3), with a scale for each row of both operands.

A token's scale depends on that token alone, so the batch that it is in does not matter. The scales are powers of two,
so a row that tensor parallelism cuts in parts rounds to the same values, apart from underflow.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from megalith.parallel import devices

_DTYPE = torch.float8_e4m3fn
_LARGEST = 448.0
_LEAST_MAXIMUM = 1e-20  # It gives a row of zeros a scale above zero.
_MULTIPLE = 16  # CUDA takes only weights whose sides are multiples of this, so others are padded with zeros.


class Quantized(NamedTuple):
    """Holds a matrix as contiguous FP8 `values` of [rows, width], times fp32 `scales` of [rows, 1]."""

    values: Tensor
    scales: Tensor


class Fp8Weight(NamedTuple):
    """Holds a weight of [out, in] in FP8 twice: for the forward product, and transposed for the input's gradient."""

    forward: Quantized
    backward: Quantized

    def copy_(self, other: "Fp8Weight") -> None:
        """Takes the other's values in place."""
        for own, new in zip((*self.forward, *self.backward), (*other.forward, *other.backward), strict=True):
            own.copy_(new)


def quantize_rows(rows: Tensor) -> Quantized:
    """Rounds bf16 [rows, width] to FP8. A row that is not finite gets NaNs, so an overflow is still noticed."""
    if padding := -rows.shape[1] % _MULTIPLE:
        rows = F.pad(rows, (0, padding))
    maxima = rows.abs().amax(1, keepdim=True).float().clamp(min=_LEAST_MAXIMUM)
    scales = (maxima / _LARGEST).log2().ceil().exp2()
    # Dividing by a power of two is exact in bf16, which spares an uncompiled pass a copy in fp32.
    return Quantized((rows / scales.to(rows.dtype)).to(_DTYPE).contiguous(), scales)


def quantize_weight(weight: Tensor) -> Fp8Weight:
    """Returns both FP8 forms of a weight."""
    weight, (rows, columns) = weight.detach().bfloat16(), weight.shape
    if rows % _MULTIPLE or columns % _MULTIPLE:
        weight = F.pad(weight, (0, -columns % _MULTIPLE, 0, -rows % _MULTIPLE))
    return Fp8Weight(quantize_rows(weight), quantize_rows(weight.T.contiguous()))


def fp8_linear(x: Quantized, weight: Quantized, width: int, *, is_forward: bool) -> Tensor:
    """Returns the first `width` columns of `x @ weight.T`, in bf16. Only a forward product accumulates less exactly."""
    y = devices.fp8_product(x.values, x.scales, weight.values, weight.scales, fast=is_forward)
    return y if y.shape[1] == width else y[:, :width].clone(memory_format=torch.contiguous_format)
