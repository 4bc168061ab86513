"""The layouts that CUDA's FP8 product takes with a scale for each row. A CPU's accepts others too."""

import torch

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def check_scaled_mm(left, right, left_scales, right_scales, bias=None, _=None, out_dtype=None, *__, **___):
    """Takes the arguments of `torch._scaled_mm`, and raises an AssertionError if CUDA would refuse them."""
    (rows, inner), columns = left.shape, right.shape[1]
    rules = {
        "a left operand that is not row-major": left.stride() == (inner, 1),
        "a right operand that is not column-major": right.stride() == (1, inner),
        "a size that is no multiple of 16": inner % 16 == 0 and columns % 16 == 0,
        "operands of the wrong types": left.dtype in _FP8 and right.dtype == torch.float8_e4m3fn,
        "scales that are not [rows, 1] and [1, columns]": (left_scales.shape, right_scales.shape)
        == ((rows, 1), (1, columns)),
        "scales that are not contiguous fp32": all(
            scales.is_contiguous() and scales.dtype == torch.float32 for scales in (left_scales, right_scales)
        ),
        "a result or a bias that is not bf16": out_dtype == torch.bfloat16
        and (bias is None or bias.dtype == out_dtype),
    }
    for mistake, holds in rules.items():
        if not holds:
            raise AssertionError(f"_scaled_mm got {mistake}, which CUDA refuses")
