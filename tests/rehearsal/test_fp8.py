"""FP8 on the fake GPU, which holds every product to `fp8_rules`."""

import pytest
import torch

from megalith.parallel import devices, torch_internals
from megalith.parallel.layers.fp8 import quantize_rows, quantize_weight
from tests.rehearsal.cases import FP8_CASES
from tests.rehearsal.fp8_rules import check_scaled_mm
from tests.rehearsal.test_rehearsal import library, rehearsed  # noqa: F401
from tests.train.conftest import configs, corpus  # noqa: F401


def operands(rows=5, inner=32, columns=16):
    torch.manual_seed(0)
    x, weight = (
        quantize_rows(torch.randn(rows, inner).bfloat16()),
        quantize_weight(torch.randn(columns, inner)),
    )
    return x.values, weight.forward.values.T, x.scales, weight.forward.scales.T


def test_the_cpus_emulation_gives_what_torchs_fp8_product_does():
    left, right, left_scales, right_scales = arguments = operands(inner=40, columns=24)
    check_scaled_mm(*arguments, out_dtype=torch.bfloat16)
    emulated = devices.fp8_product(left, left_scales, right.T, right_scales.T, fast=False)
    torch.testing.assert_close(emulated, torch_internals.scaled_mm(*arguments, False), rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (0, lambda left: left.T.contiguous().T, "not row-major"),
        (1, torch.Tensor.contiguous, "not column-major"),
        (1, lambda right: right[:, :8], "no multiple of 16"),
        (1, lambda right: right.to(torch.float8_e5m2), "wrong types"),
        (2, torch.Tensor.flatten, r"not \[rows, 1\]"),
        (3, torch.Tensor.bfloat16, "not contiguous fp32"),
    ],
)
def test_the_rules_notice_each_mistake(place, spoil, message):
    arguments = [*operands()]
    arguments[place] = spoil(arguments[place])
    with pytest.raises(AssertionError, match=message):
        check_scaled_mm(*arguments, out_dtype=torch.bfloat16)


@pytest.mark.slow
def test_each_wide_layer_has_two_fp8_products_in_a_micro_batch(library, configs, tmp_path):  # noqa: F811
    seen = rehearsed(FP8_CASES, library, configs, tmp_path)
    counts = {
        name: [operator for operator, _ in seen[name]["calls"]].count("_scaled_mm") for name in FP8_CASES
    }
    # Two micro-batches, two products, the blocks, and four layers in each, or five with a gate.
    assert counts == {
        "fp8": 4 * 2 * 4,
        "fp8-uneven": 4 * 2 * 5,
        "fp8-sharded": 4 * 2 * 4,
        "fp8-compiled": 4 * 1 * 4,
    }
