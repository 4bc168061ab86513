"""FP8 (e4m3) operands for matrix products, with a scale for each row.

A token's scale depends on that token alone, so the batch that it is in does not matter. The scales are powers of two,
so a row that tensor parallelism cuts in parts rounds to the same values, apart from underflow.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FP8_MULTIPLE = 16
"""Both sides of a weight must be multiples of this for CUDA's FP8 products."""

_DTYPE = torch.float8_e4m3fn
_LARGEST = 448.0
_LEAST_MAXIMUM = 1e-20  # Gives a row of zeros a finite scale.


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns bf16 [rows, width] as contiguous FP8 values and [rows, 1] fp32 scales, whose product is near to it.

    A row that is not finite comes back as NaN, so an overflow still reaches the gradient's norm.
    """
    maxima = rows.abs().amax(1, keepdim=True).float().clamp(min=_LEAST_MAXIMUM)
    scales = (maxima / _LARGEST).log2().ceil().exp2()
    # Dividing by a power of two is exact in bf16, which spares an uncompiled pass a copy in fp32.
    return (rows / scales.to(rows.dtype)).to(_DTYPE).contiguous(), scales


class Fp8Weight(NamedTuple):
    """Holds a weight of [out, in] in FP8 twice: for the forward product, and transposed for the input's gradient."""

    values: Tensor
    scales: Tensor
    transposed: Tensor
    transposed_scales: Tensor


def quantize_weight(weight: Tensor) -> Fp8Weight:
    """Returns both FP8 forms of a bf16 weight."""
    return Fp8Weight(*quantize_rows(weight), *quantize_rows(weight.T.contiguous()))
